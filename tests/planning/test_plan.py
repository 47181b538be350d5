import json

import jax
import pytest

from minimax_jax.planning import toolchain
from minimax_jax.planning.layouts import compare_layouts
from minimax_jax.planning.plan import make_plan
from tests import tiny
from tests.planning.released import M1, M2, deploy, m3
from tests.shared import shared
from tests.support import small_llm


@pytest.fixture
def plan(command, tmp_path):
    def plan(config, *flags):
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        return command("plan", path, *flags)

    return plan


@pytest.mark.parametrize(
    ("name", "parameters", "gpus"), [("MiniMax-M1-80k", 456_089_655_296, 16), ("MiniMax-M2", 228_689_764_864, 4)]
)
def test_released_configs_have_their_published_parameters(command, name, parameters, gpus):
    code, out, _ = command("plan", shared(f"configs/{name}.json"), "--json")
    found = json.loads(out)
    assert (code, found["parameters"], found["fits"], found["tensor_parallel_size"]) == (0, parameters, True, gpus)


def test_the_figures_for_m2_are_those_worked_by_hand():
    found = make_plan(deploy(M2, 8, kv_cache_dtype="fp8"))
    experts, attention, vocabulary = 62 * 256 * 3 * 1536 * 3072, 62 * 3072 * 128 * 2 * (48 + 8), 2 * 200064 * 3072
    routers = 62 * 4 * 256 * 3072
    assert found.parameters == 228_689_764_864
    assert found.weight_bytes_per_device == pytest.approx(
        (experts + attention + 2 * vocabulary) / 8 + routers, rel=1e-3
    )
    assert found.kv_bytes_per_token == 62 * 2 * (128 + 4)
    assert 0 <= found.usable_bytes_per_device - found.total_bytes_per_device < 128 * found.kv_bytes_per_token

    short, long, _ = found.decode_floors
    assert short.bytes_per_device == pytest.approx((experts / 32 + attention + vocabulary) / 8 + routers, rel=0.01)
    assert long.bytes_per_device - short.bytes_per_device == (196608 - 128) * found.kv_bytes_per_token
    assert long.milliseconds == pytest.approx(long.bytes_per_device / 3.35e9, abs=1e-3)


def test_a_sparse_layer_reads_every_index_key_and_only_the_chosen_blocks():
    short, long, _ = make_plan(deploy(m3(schedule=[1, 1]), 8)).decode_floors
    index_keys, blocks = (long.context - 128) * 128 * 2, (2048 - 128) * 2 * 128 * 2
    assert long.bytes_per_device - short.bytes_per_device == 2 * (index_keys + blocks)


@pytest.mark.parametrize(("name", "devices"), [("hybrid", 2), ("m2-fp8", 4), ("m3-nvfp4", 1)])
def test_an_engine_holds_what_was_planned(command, checkpoint, name, devices):
    options = {"dtype": "bfloat16", "tensor_parallel_size": devices, "max_num_seqs": 4, "max_model_len": 512}
    flags = [part for key, value in options.items() for part in ("--" + key.replace("_", "-"), value)]
    found = json.loads(command("plan", checkpoint(name), "--json", *flags)[1])
    runner = small_llm(checkpoint(name), **options)._engine.runner

    def held(tree):
        return sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(tree))

    assert found["weight_bytes_per_device"] == held(runner.programs.weights)
    assert found["kv_bytes_per_device"] + found["state_bytes_per_device"] == held(runner.state)


def test_snapshots_are_counted_and_a_plan_without_them_says_so(plan):
    flags = "--tensor-parallel-size", 16
    assert "for 64 sequence(s) and 32 snapshot(s)" in plan(M1, *flags)[1]
    _, out, errors = plan(M1, *flags, "--json")
    roomy = json.loads(out)
    assert (roomy["prefix_caching"], roomy["snapshots"]) == (True, 32)
    assert "Prefix caching is off" not in errors

    _, out, errors = plan(M1, *flags, "--json", "--max-model-len", roomy["kv_tokens"] + 1)
    tight = json.loads(out)
    assert (tight["fits"], tight["prefix_caching"], tight["snapshots"]) == (True, False, 0)
    assert "Prefix caching is off" in errors


def test_what_does_not_fit_is_told_what_would(plan):
    code, out, _ = plan(M1, "--tensor-parallel-size", 8)
    assert code == 0
    assert "does not fit on 8 x h100" in out
    suggested = [line.split()[:2] for line in out.split("would fit\n")[1].splitlines()]
    assert suggested[:4] == [
        ["--tensor-parallel-size", "16"],
        ["--quantize", "fp8"],
        ["--quantize", "int4"],
        ["--gpu", "h200"],
    ]
    for flags in suggested[:4]:
        assert json.loads(plan(M1, "--tensor-parallel-size", 8, *flags, "--json")[1])["fits"]


def test_groups_give_m3_on_16_gpus_three_times_the_room(command):
    found = json.loads(command("plan", config := shared("configs/MiniMax-M3.json"), "--num-gpus", 16, "--json")[1])
    by_groups = {each["data_parallel_size"]: each for each in found["layouts"]}
    assert list(by_groups) == [4, 2, 1, 8, 16]
    assert found["kv_tokens"] == by_groups[4]["kv_tokens"] > 3 * by_groups[1]["kv_tokens"] > 0 == by_groups[16]["batch"]
    assert found["command"] == f"minimax-jax serve {config} --data-parallel-size 4 --tensor-parallel-size 4"


def test_six_gpus_share_out_256_experts_and_the_floors_are_those_worked_by_hand():
    best, other = compare_layouts(deploy(M2, 1), 6)
    assert [(each.data_parallel_size, each.tensor_parallel_size) for each in (best, other)] == [(3, 2), (6, 1)]
    assert deploy(M2, 2, groups=3).model.layers[0].block_sparse_moe.experts.w1.weight.shape[0] == 6 * 43
    hidden = best.batch // 3 * 3072 * 2
    sums, gather_and_scatter = 2 * 2 * hidden / 2, 2 * 3 * hidden * 5 / 6
    assert best.interconnect_milliseconds == pytest.approx(62 * (sums + gather_and_scatter) / 450e6, abs=1e-3)


def test_the_command_for_the_best_layout_keeps_the_options(plan):
    flags = ["--max-model-len", 999, "--no-enable-prefix-caching", "--dtype", "float16"]
    code, out, _ = plan(tiny.MODELS["m2"] | {"intermediate_size": 64}, "--num-gpus", 3, "--quantize", "int4", *flags)
    convert, serve = out.splitlines()[-1].split(" && ")
    assert (code, "as 3 groups of 1" in out) == (0, True)
    assert convert.endswith("config.json model-int4 --quantize int4")
    assert serve == (
        "minimax-jax serve model-int4 --dtype float16 --max-model-len 999 --no-enable-prefix-caching "
        "--data-parallel-size 3 --tensor-parallel-size 1"
    )


def test_a_context_that_does_not_fit_is_told_what_would():
    found = make_plan(deploy(m3(), 8, max_model_len=550_000))
    offers = {each.flags: each.max_model_len for each in found.alternatives}
    longest = make_plan(deploy(m3(), 8)).max_model_len
    assert not found.fits
    assert offers[f"--max-model-len {longest}"] == longest < 550_000 == offers["--kv-cache-dtype fp8"]


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (tiny.MODELS["m2"], ["--gpu", "h1000"], "gpu must be one of h100, h200"),
        (tiny.MODELS["m2"], ["--tensor-parallel-size", 3], "tensor_parallel_size can be 1, 2, 4, 8"),
        (tiny.MODELS["m2"], ["--num-gpus", 4, "--data-parallel-size", 2], "leave --data-parallel-size out"),
        (tiny.MODELS["m2"], ["--num-gpus", 4, "--expert-parallel-size", 3], "does not split over 4 GPUs"),
        (tiny.MODELS["m2"], ["--quantize", "int3"], "quantize must be one of fp8, int4"),
        (tiny.MODELS["m2"], ["--gpu", "mi300x", "--compile"], "Only NVIDIA's GPUs"),
        (tiny.MODELS["m2"], ["--gpu", "a100", "--kernels", "pallas"], "kernels='pallas' cannot run"),
        (tiny.MODELS["m2"], ["--compile"], "needs"),
        (tiny.MODELS["m2-fp8"], ["--quantize", "fp8"], "already quantized"),
    ],
)
def test_mistakes_are_named(plan, monkeypatch, config, flags, message):
    monkeypatch.setattr(toolchain, "find_ptxas", lambda: None)
    code, out, _ = plan(config, *flags)
    assert message in code
    assert not out
