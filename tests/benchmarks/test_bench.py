"""The CPU benchmark's arithmetic, and that it runs. Nothing here depends on how long anything takes."""

import math

import pytest

from benchmarks.cpu import machine, report
from benchmarks.cpu.profiling import OPS, scopes_of
from benchmarks.cpu.race import OURS, PEERS, Entry, Result, race
from benchmarks.cpu.shapes import SHAPES, write_checkpoint
from convert.tensors.table import expected_tensors


@pytest.mark.parametrize(("name", "millions"), [("hybrid", 758), ("m2", 525), ("m3", 234)])
def test_the_shapes_have_their_stated_sizes(name, millions):
    assert (
        round(sum(math.prod(spec.shape) for spec in expected_tensors(SHAPES[name].config).values()) / 1e6) == millions
    )


def test_the_work_of_m2_is_what_its_sizes_give():
    config, attention, experts = SHAPES["m2"].config, 768 * 128 * (2 * 12 + 2 * 2), 8 * 3 * 768 * 384
    flops = 8 * 2 * attention + 7 * (2 * experts + 4 * 12 * 128 * 1024)
    assert machine.prefill_flops(config, 2048) == pytest.approx(flops, rel=0.01)
    read = 2 * (8 * (attention + experts + 2 * 2 * 128 * 2048) + 32000 * 768)
    assert sum((by_op := machine.decode_bytes(config, 2048, 1)).values()) == pytest.approx(read, rel=0.01)
    assert by_op["mlp"] == pytest.approx(2 * 8 * experts, rel=0.001)
    assert machine.decode_bytes(SHAPES["m2-int4"].config, 2048, 1)["mlp"] == pytest.approx(4.5 * experts, rel=0.001)


def test_stolen_time_is_a_share_of_the_time_that_was_wanted(tmp_path):
    (stat := tmp_path / "stat").write_text("cpu  100 0 20 5000 7 0 0 10 0 0\ncpu0 1 1 1 1 1 1 1 1 0 0\n")
    before = machine.read_ticks(stat)
    stat.write_text("cpu  150 2 25 9000 90 1 2 30 0 0\n")
    assert machine.read_ticks(stat).stolen_since(before) == 0.25


def test_a_ratio_is_our_median_over_the_peers():
    entries = {OURS: Entry([], [[90, 30, 10]] * 3), "peer": Entry([], [[10], [20], [60]], logit_gap=0.02)}
    table = report.speeds([(SHAPES["m2"], Result(entries, {}, [], (0, 0), 0, []))])
    assert "| m2 | peer | 10 (3.00x) | 20 (1.50x) | 60 (0.50x) | 0.00 | 2.0% |" in table


def test_an_instruction_belongs_to_its_innermost_scope():
    paths = {"a.1": "jit(f)/mlp/router/top_k", "b": "jit(f)/mlp/add", "c": "jit(mlp_like)/add"}
    program = "\n".join(f'  %{name} = f32[] add(%x), metadata={{op_name="{path}"}}' for name, path in paths.items())
    assert scopes_of(program) == {"a.1": "router", "b": "mlp"}


@pytest.mark.live
def test_transformers_runs_the_same_model_and_a_missing_peer_is_named(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setitem(
        PEERS, "transformers", PEERS["transformers"]._replace(settings=PEERS["transformers"].settings[:1])
    )
    monkeypatch.setitem(PEERS, "llama.cpp", PEERS["llama.cpp"]._replace(needs=("no_such_package",)))
    shape = SHAPES["m2"].shrunk()
    result = race(shape, write_checkpoint(shape, tmp_path / "weights"), rounds=1)
    assert 0 < result.entries["transformers"].logit_gap < 0.03
    assert "| m2 | llama.cpp | missing: no_such_package is not installed |" in report.speeds([(shape, result)])
    assert all(set(each) == set(OPS) and min(each[op] for op in OPS[:-1]) > 0 for each in result.profiles)
