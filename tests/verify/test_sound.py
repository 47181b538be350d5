"""Sound models pass, and what `verify` records is what the engine computes."""

import json
from unittest import mock

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from convert import convert_checkpoint
from convert.checkpoint import Checkpoint
from convert.restate import restate_llama
from minimax_jax.demo import SOURCE
from minimax_jax.loading.prepare import PreparedModel, prepare
from minimax_jax.verify import trace
from minimax_jax.verify.metrics import Errors
from minimax_jax.verify.trace import Feeder, run_whole
from minimax_jax.verify.variants import in_float32, load_alone
from pallas_kernels.native import library
from tests import tiny
from tests.shared import shared
from tests.support import exhaustive, relative_errors, run_python, small_llm
from tests.verify.helpers import findings, row, settings, verify

SAMPLES = [
    "m1",
    "m3-mxfp8",
    *exhaustive("m2-fp8", "text01-hf", "text01-head128", "m2-fp8-head128", "m3", "m3-mxfp8-head128", "m3.1-nvfp4"),
]


def test_its_figures_are_those_of_the_engine(m2):
    tokens, positions = np.random.RandomState(0).randint(0, 256, 150).astype(np.int32), np.arange(3, 150, 7)
    asked = prepare(m2, *settings(max_model_len=150))
    feeder = Feeder(*load_alone(asked), tokens, positions)
    exact = run_whole(in_float32(asked, asked.limits).load(), tokens, positions)
    decoded, prefilled = (feeder.run(decode=decode) for decode in (True, False))

    engine = small_llm(m2, dtype="bfloat16", max_num_seqs=1).logits(tokens, chunk_size=1)[positions]
    assert np.median(relative_errors(decoded.logits, engine)) < 1e-5
    assert np.median(relative_errors(prefilled.logits, engine)) < 0.01

    errors = Errors.between(decoded, exact, positions)
    p, q = (log_softmax(run.logits.astype(np.float64), axis=-1) for run in (exact, decoded))
    np.testing.assert_allclose(errors.error, relative_errors(decoded.logits, exact.logits), rtol=1e-4)
    np.testing.assert_allclose(errors.kl, np.sum(np.exp(p) * (p - q), axis=-1), rtol=1e-4)
    assert 1e-3 < errors.worst < 0.02


def test_the_first_layers_are_read_alone_and_keep_the_slopes_of_the_full_depth(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "dense", num_hidden_layers=8)
    with mock.patch.object(Checkpoint, "read", autospec=True, side_effect=Checkpoint.read) as read:
        report = verify(folder, layers=2, dtype="float32")
    names = {name for call in read.call_args_list for name in call.args[1]}
    assert {name.split(".")[1] for name in names if name.startswith("layers.")} == {"0", "1"}
    assert not report.failures, findings(report)
    # The slowest heads of layers 4, 5 and 6, which were not loaded, and the second slowest of layer 6.
    assert row(report, "decay").figures | {"error": 0} == {
        "error": 0,
        "limit": 2e-6,
        "frozen_in_bfloat16": 4,
        "heads": 48,
    }
    assert [row(report, name).verdict for name in ("cache", "router", "routing")] == ["skip"] * 3


@pytest.mark.slow
def test_one_model_is_held_at_a_time(m2):
    held, load = [], PreparedModel.load

    def counted(prepared):
        model = load(prepared)
        held.append(sum(array.shape == model.embed_tokens.weight.shape for array in jax.live_arrays()))
        return model

    with mock.patch.object(PreparedModel, "load", counted):
        report = verify(m2, tensor_parallel_size=2, kv_cache_dtype="fp8")
    assert len(held) == 3 + library.available()  # The CPU kernels are compared with XLA.
    assert max(held) == held[0]
    assert row(report, "sharding").verdict == "pass"
    assert row(report, "cache").figures["bytes_per_value"] == 1 + 4 / 16


@pytest.mark.slow
def test_a_large_vocabulary_has_only_some_positions_recorded(m2, monkeypatch):
    monkeypatch.setattr(trace, "_TRACE_BYTES", 0)
    report = verify(m2, tokens=700)
    positions = report.errors["decode"].positions
    assert (len(positions), positions[0], positions[-1]) == (256, 0, 699)
    assert not report.failures, findings(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m2", {"dtype": "float16", "kv_cache_dtype": "fp8_e5m2"}),
        ("m2", {"dtype": "float32", "kv_cache_dtype": "fp8_e4m3fnuz"}),
        ("m2", {"load_format": "dummy"}),
        ("m2-fp8", {"fp8_activations": True}),
        *exhaustive(
            ("m2", {"dtype": "float16", "kv_cache_dtype": "float32"}),
            ("hybrid", {"dtype": "float16"}),
            ("m3", {"tensor_parallel_size": 4}),
        ),
    ],
    ids=str,
)
def test_other_settings_pass(checkpoint, name, options, record_property):
    report = verify(checkpoint(name), tokens=200, **options)
    record_property("findings", findings(report))
    assert not report.failures, findings(report)


@pytest.mark.slow
@pytest.mark.parametrize("kv_cache_dtype", ["fp8_e4m3fn", *exhaustive("auto")])
@pytest.mark.parametrize("name", SAMPLES)
def test_the_samples_pass(name, kv_cache_dtype, record_property):
    report = verify(shared(f"samples/{name}"), tokens=None, kv_cache_dtype=kv_cache_dtype)
    record_property("findings", findings(report))
    assert not report.failures, findings(report)


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.exhaustive
def test_the_interpreted_kernels_pass(checkpoint, record_property):
    pytest.importorskip("jax", minversion="0.11.2")
    report = verify(checkpoint("head128"), tokens=16, kernels="pallas")
    record_property("findings", findings(report))
    assert not report.failures, findings(report)
    assert row(report, "pallas").verdict == "pass"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_bfloat16_decoding_is_no_worse_at_token_32000_than_at_200(tmp_path, record_property):
    folder = tiny.write_checkpoint(tmp_path, "hybrid", num_attention_heads=4, num_key_value_heads=1)
    report = verify(folder, tokens=32_000)
    early, late = (np.median(report.errors["decode"].error[end - 100 : end]) for end in (200, 32_000))
    record_property("error at 200 and 32,000", (float(early), float(late)))
    assert late < 1.5 * early
    assert not report.failures, findings(report)


@pytest.mark.live
@pytest.mark.parametrize(("name", "converted"), [("hybrid", True), ("m2-fp8", False), ("m3-nvfp4", True)])
def test_the_first_layers_agree_with_transformers(tmp_path, name, converted):
    folder = tiny.write_checkpoint(tmp_path / "hf", name, num_hidden_layers=4)
    folder = convert_checkpoint(folder, tmp_path / "orbax") if converted else folder
    report = verify(folder, layers=2, tokens=150, against_transformers=True)
    assert not report.failures, findings(report)
    assert row(report, "transformers").figures["error"] < 1e-5


@pytest.fixture(scope="module")
def demo_model(tmp_path_factory):
    return restate_llama(SOURCE, tmp_path_factory.mktemp("demo") / "hf")


@pytest.mark.hub
@pytest.mark.exhaustive
@pytest.mark.parametrize("kv_cache_dtype", ["fp8_e4m3fn", "auto"])
def test_the_demo_model_passes(demo_model, kv_cache_dtype, record_property):
    flags = "--dtype", "bfloat16", "--kv-cache-dtype", kv_cache_dtype, "--tokens", 256, "--json"
    run = run_python("-m", "minimax_jax", "verify", demo_model, *flags, XLA_FLAGS=None, JAX_NUM_CPU_DEVICES="1")
    assert run.returncode == 0, run.stdout[:3000] + run.stderr
    record_property("checks", json.loads(run.stdout)["checks"])
