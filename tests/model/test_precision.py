"""The rules that no `dtype` option overrides."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import minimax_jax
from benchmarks.precision.faults import planted
from convert.config.dialects import parse_config
from minimax_jax.model import stack
from minimax_jax.model.layers.lightning import decay_slopes
from minimax_jax.model.weights import named_weights
from tests import numpy_model, tiny
from tests.shared import shared
from tests.support import exhaustive, greedy, relative_errors, small_llm


@pytest.mark.parametrize("source", ["tiny", *exhaustive("text01-hf")])
def test_bfloat16_decoding_does_not_drift(checkpoint, source, record_property):
    folder = checkpoint("hybrid") if source == "tiny" else shared(f"samples/{source}")
    tokens = np.random.RandomState(0).randint(0, 256, 3000)
    exact = small_llm(folder, max_model_len=3000, max_num_batched_tokens=500).logits(tokens)
    errors = relative_errors(small_llm(folder, dtype="bfloat16", max_model_len=3000).logits(tokens, 1), exact)
    first, last = np.median(errors[:200]), np.median(errors[-200:])
    record_property("median error, first and last 200", (float(first), float(last)))
    assert last < 0.035
    assert last < 1.5 * first


def test_a_slow_decay_survives_3000_steps_of_a_bfloat16_model(tmp_path):
    """One layer stands in for M1's layer 78, whose last head a bfloat16 decay would take to 3,000 and state to 256."""

    def constant_keys_and_values(tensors):
        tensors["model.embed_tokens.weight"][:] = 1
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[:] = 1
            elif name.endswith(("out_proj.weight", "w2.weight")):
                tensor[:] = 0
            elif name.endswith("qkv_proj.weight"):
                # The input is all ones, and silu(1.2785) rounds to 1.
                tensor[:] = 0
                tensor[:, :2] = 1.25, 0.0285

    slopes = decay_slopes(parse_config(tiny.M1), layer=78)[-8:]
    assert slopes[-1] == pytest.approx(4.9486e-5, rel=1e-4)
    folder = tiny.write_checkpoint(tmp_path, "dense", edit=constant_keys_and_values, num_hidden_layers=1)
    llm = small_llm(folder, dtype="bfloat16", max_model_len=3000, max_num_seqs=1)
    with planted(stack, {"decay_slopes": lambda *_: slopes}):
        llm.logits([0] * 3000, chunk_size=1)
    np.testing.assert_allclose(np.asarray(llm._engine.runner.state.caches[0])[0, -1], 2788, atol=1)


def test_a_router_bias_that_bfloat16_would_flatten_still_chooses(tmp_path):
    def only_the_bias_decides(tensors):
        for layer in ("model.layers.0.block_sparse_moe", "model.layers.1.block_sparse_moe"):
            tensors[f"{layer}.gate.weight"][:] = 0
            tensors[f"{layer}.e_score_correction_bias"][:] = 8 + np.arange(8) / 1000
            for expert in range(6):
                tensors[f"{layer}.experts.{expert}.w2.weight"][:] = np.nan

    folder, tokens = tiny.write_checkpoint(tmp_path, "m2", edit=only_the_bias_decides), np.arange(20)
    expected = numpy_model.logits(*numpy_model.read(folder, only_the_bias_decides), tokens)
    assert relative_errors(small_llm(folder, dtype="bfloat16").logits(tokens), expected).max() < 0.03


def test_a_bfloat16_model_keeps_its_head_narrow_its_router_wide_and_its_fp8_quantized(checkpoint):
    model = minimax_jax.load(checkpoint("m2-fp8"), tensor_parallel_size=1)
    dtypes = {name.removeprefix("layers.0."): weight.dtype for name, weight in named_weights(model).items()}
    assert dtypes["lm_head.weight"] == jnp.bfloat16
    assert dtypes["block_sparse_moe.gate.weight"] == dtypes["block_sparse_moe.e_score_correction_bias"] == jnp.float32
    assert dtypes["block_sparse_moe.experts.w1.weight"] == dtypes["self_attn.q_proj.weight"] == jnp.float8_e4m3fn
    on_disk = sum(file.stat().st_size for file in checkpoint("m2-fp8").glob("*.safetensors"))
    assert sum(weight.nbytes for weight in jax.tree.leaves(model)) < 1.01 * on_disk

    logits = np.asarray(model(np.arange(8)[None]))
    assert logits.dtype == np.float32
    assert np.mean(logits == logits.astype(ml_dtypes.bfloat16)) < 0.01


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_float32_product_asks_for_full_precision(checkpoint, dtype):
    """A CPU gives full precision anyway, so only the program's text shows what a GPU would do."""
    model = minimax_jax.load(checkpoint("hybrid"), dtype=dtype, tensor_parallel_size=1)

    def every_path(model, tokens):
        return model(tokens), minimax_jax.generate(model, tokens, np.array([8]), jax.random.key(0))

    text = jax.jit(every_path).lower(model, np.zeros((1, 8), np.int32)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    wide = [line for line in products if re.search(r": \(tensor<[\dx]*f32>", line)]
    assert wide
    assert all("HIGHEST" in line for line in wide)
    assert all(line.rstrip().endswith("f32>") for line in products)


def test_weights_too_large_for_float16_are_refused(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "m2", edit=lambda tensors: tensors["lm_head.weight"][3].fill(1e6))
    with pytest.raises(minimax_jax.InputError, match=r"lm_head\.weight has values too large for float16"):
        minimax_jax.load(folder, dtype="float16")


def test_logits_that_are_not_finite_raise_and_harm_no_later_request(checkpoint, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][ord("!")] = np.nan

    llm = small_llm(tiny.write_checkpoint(tmp_path, "hybrid", edit=spoil))
    with pytest.raises(FloatingPointError, match="not finite"):
        llm.generate(["fine", "bad!"], greedy(3))
    assert (
        llm.generate("ok", greedy(3))[0].outputs == small_llm(checkpoint("hybrid")).generate("ok", greedy(3))[0].outputs
    )
