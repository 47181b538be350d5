"""Logits against transformers' stored values, and against float64 equations where transformers has no such model."""

import numpy as np
import pytest
from scipy.special import log_softmax

import minimax_jax
from convert import convert_checkpoint
from tests import numpy_model, tiny
from tests.support import exhaustive, greedy, relative_errors, small_llm


@pytest.mark.parametrize("name", ["hybrid", "dense", "m2", "m2-fp8", "m3"])
def test_the_float64_reference_agrees_with_transformers(checkpoint, name):
    tokens, expected = tiny.reference(name)
    np.testing.assert_allclose(
        numpy_model.logits(*numpy_model.read(checkpoint(name)), tokens), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["hybrid", "hybrid-hf", "dense", "m2-fp8", "m3-mxfp8", "m3-nvfp4", *exhaustive("m2")])
def test_float32_matches_at_every_chunk_size_before_and_after_conversion(checkpoint, name, tmp_path):
    tokens, expected = tiny.reference(name)
    for folder in (checkpoint(name), convert_checkpoint(checkpoint(name), tmp_path / "orbax")):
        llm = small_llm(folder)
        for chunk_size in (None, 37, 1):
            logits = llm.logits(tokens, chunk_size)
            assert logits.dtype == np.float32
            np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["hybrid", "m2-fp8", "m3-mxfp8"])
def test_prompts_whose_last_layer_is_cut_short_match_beside_one_that_is_scored(checkpoint, name):
    tokens, expected = tiny.reference(name)
    expected, lengths = log_softmax(expected, axis=-1), [len(tokens), 1, 30, 2, 65, 129]
    prompts = [{"prompt_token_ids": tokens[:length].tolist()} for length in lengths]
    params = [greedy(1, logprobs=5, prompt_logprobs=0 if length == 30 else None) for length in lengths]
    results = small_llm(checkpoint(name), enable_prefix_caching=False).generate(prompts, params)

    checked = [(result.outputs[0].logprobs[0], length - 1) for result, length in zip(results, lengths, strict=True)]
    for found, position in [*checked, *zip(results[2].prompt_logprobs[1:], range(29), strict=True)]:
        assert [entry.logprob for entry in found.values()] == pytest.approx(expected[position, list(found)], abs=1e-4)


@pytest.mark.parametrize("name", ["hybrid", "m2-fp8", "m3"])
def test_calling_the_model_matches_for_each_row(checkpoint, name):
    tokens, expected = tiny.reference(name)
    model = minimax_jax.load(checkpoint(name), dtype="float32", tensor_parallel_size=2)
    np.testing.assert_allclose(model(np.stack([tokens[::-1], tokens]))[1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "dtype", "kv_cache_dtype", "bound"),
    [
        ("hybrid", "float16", "auto", 0.003),
        *exhaustive(("m2-fp8", "float16", "auto", 0.003)),
        ("hybrid", "bfloat16", "float32", 0.02),
        ("m2-fp8", "bfloat16", "auto", 0.02),
        ("m2", "float32", "bfloat16", 0.01),
        ("m3-nvfp4", "bfloat16", "auto", 0.03),
    ],
)
def test_16_bit_runs_stay_close(checkpoint, name, dtype, kv_cache_dtype, bound):
    tokens, expected = tiny.reference(name)
    llm = small_llm(checkpoint(name), dtype=dtype, kv_cache_dtype=kv_cache_dtype, tensor_parallel_size=2)
    assert llm._engine.runner.state.caches[-1].dtype == (dtype if kv_cache_dtype == "auto" else kv_cache_dtype)
    for chunk_size in (50, 1):
        # Random routers sit near ties, so single tokens may be far off. The lower bound shows that the dtype is used.
        assert 1e-5 < np.median(relative_errors(llm.logits(tokens, chunk_size), expected)) < bound


@pytest.mark.parametrize(
    ("name", "devices", "overrides"),
    [
        ("hybrid", 6, {"num_attention_heads": 6, "num_local_experts": 3}),
        ("hybrid", 1, {"postnorm": False, "rotary_dim": 16}),
        ("m2", 2, {"tie_word_embeddings": True, "use_qk_norm": False, "use_routing_bias": False}),
        ("m2-fp8", 4, {"hidden_size": 192, "intermediate_size": 160, "num_local_experts": 1, "num_experts_per_tok": 1}),
    ],
    ids=["six heads and three experts", "pre-norm hybrid", "tied and plain", "dense with partial FP8 blocks"],
)
def test_unreleased_settings_match_the_equations(tmp_path, name, devices, overrides):
    folder, tokens = tiny.write_checkpoint(tmp_path, name, **overrides), tiny.reference(name)[0][:60]
    expected = numpy_model.logits(*numpy_model.read(folder), tokens)
    assert relative_errors(small_llm(folder, tensor_parallel_size=devices).logits(tokens), expected).max() < 2e-5


def test_the_stored_format_1_checkpoint_still_gives_its_logits():
    with np.load(tiny.DATA / "format-1.npz") as expected:
        logits = small_llm(tiny.DATA / "format-1").logits(expected["tokens"])
        np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)
