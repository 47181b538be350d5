"""Whole models on the Pallas kernels, in the interpreter."""

import numpy as np
import pytest

import minimax_jax
from tests import tiny
from tests.interpreter import few_blocks, needs_pallas, race_free
from tests.shared import shared
from tests.support import exhaustive, logits_by_phase, relative_errors, small_llm

DECODED = 3
"""The last tokens of a sample, which have the longest context and, in M3, a real choice of blocks."""


@needs_pallas
@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("sample", "options", "bound"),
    [
        *exhaustive(("text01-head128", {}, 0.03), ("m2-fp8-head128", {}, 0.03), ("m3-mxfp8-head128", {}, 0.03)),
        ("m2-fp8-head128", {"fp8_activations": True}, 0.09),
        ("m3-mxfp8-head128", {"kv_cache_dtype": "fp8"}, 0.04),
    ],
)
def test_samples_prefill_and_decode_with_no_fallback(sample, options, bound, record_property):
    """With `kernels="pallas"`, an op that cannot use its kernels raises."""
    folder = shared(f"samples/{sample}")
    with np.load(folder / "expected.npz") as values:
        tokens, expected = values["tokens"], values["logits"]
    sizes = {"max_model_len": len(tokens) + 1, "max_num_seqs": 1, "max_num_batched_tokens": len(tokens)}
    with few_blocks(), race_free():
        llm = small_llm(folder, dtype="bfloat16", kernels="pallas", **sizes, **options)
        errors = relative_errors(logits_by_phase(llm, tokens, len(tokens) - DECODED), expected)
    for path, part in [("prefill", errors[:-DECODED]), ("decode", errors[-DECODED:])]:
        record_property(f"median error, {path}", float(np.median(part)))
        assert np.median(part) < bound


@needs_pallas
@pytest.mark.interpreted
@pytest.mark.exhaustive
@pytest.mark.parametrize("sample", ["text01-head128", "m3-mxfp8-head128"])
def test_a_last_layer_that_is_cut_short_gives_the_last_logits(sample, record_property):
    folder = shared(f"samples/{sample}")
    with np.load(folder / "expected.npz") as values:
        tokens, expected = values["tokens"], values["logits"]
    model = minimax_jax.load(folder, dtype="bfloat16", kernels="pallas", tensor_parallel_size=1)
    with race_free():
        cache = minimax_jax.init_cache(model, 1, len(tokens))
        logits = np.asarray(minimax_jax.prefill(model, cache, tokens[None], [len(tokens)])[0][0])
    known = slice(model.vocabulary.num_tokens)
    record_property("error", error := float(relative_errors(logits[known], expected[-1, known])))
    assert error < 0.03


@needs_pallas
@pytest.mark.interpreted
def test_the_kernels_run_on_a_mesh(checkpoint):
    tokens, expected = tiny.reference("head128")
    llm = small_llm(checkpoint("head128"), dtype="bfloat16", kernels="pallas", tensor_parallel_size=2, max_num_seqs=1)
    with race_free():
        assert np.median(relative_errors(llm.logits(tokens[:20]), expected[:20])) < 0.03


def test_kernels_that_cannot_take_the_model_are_refused(checkpoint):
    with pytest.raises(minimax_jax.InputError, match="kernels='pallas' cannot run"):
        minimax_jax.load(checkpoint("hybrid"), kernels="pallas")
