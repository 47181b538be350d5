"""`load_format="dummy"`: any config runs on random weights."""

import json

import jax
import numpy as np
import pytest

import minimax_jax
from minimax_jax.cli import make_app
from minimax_jax.model.weights import named_weights
from pallas_kernels.matmul.quantized import dequantize
from tests import tiny


def bare_config(folder, name):
    (path := folder / "config.json").write_text(json.dumps(tiny.make_config(name)))
    return path


@pytest.mark.parametrize("name", ["m2-fp8", "m3-nvfp4"])
def test_weights_in_every_format_keep_activations_near_one(tmp_path, name):
    model = minimax_jax.load(bare_config(tmp_path, name), load_format="dummy", tensor_parallel_size=1)
    layer = model.layers[1]
    for matrix in (layer.self_attn.q_proj, layer.block_sparse_moe.experts.w2, model.lm_head):
        values = np.asarray(dequantize(matrix.matrix, "float32"))
        assert 0.6 < values.std() * values.shape[-1] ** 0.5 < 1.6
        assert abs(values.mean()) < 0.05 * values.std()
        assert np.linalg.matrix_rank(values.reshape(-1, values.shape[-1])) == min(values.shape[-1], values[..., 0].size)
    assert np.allclose(layer.input_layernorm(np.ones(model.config.hidden_size, np.float32)), 1, atol=0.21)


def test_weights_differ_by_name_and_not_by_mesh(tmp_path):
    path = bare_config(tmp_path, "dense")
    one, two = (minimax_jax.load(path, load_format="dummy", tensor_parallel_size=size) for size in (1, 2))
    assert all(map(np.array_equal, jax.tree.leaves(one), jax.tree.leaves(two)))
    assert len(two.embed_tokens.weight[...].addressable_shards[0].data) == two.config.vocab_size // 2
    assert len({np.asarray(weight[...]).tobytes() for weight in named_weights(one).values()}) == len(named_weights(one))


def test_the_command_generates_from_a_config_alone(tmp_path, capsys):
    flags = ["--load-format", "dummy", "--tensor-parallel-size", "1", "--max-model-len", "128", "--max-tokens", "24"]
    make_app()(["generate", str(bare_config(tmp_path, "m2")), "--prompt", "héllo", *flags], standalone_mode=False)
    assert len(set(capsys.readouterr().out)) > 4


def test_bad_options_are_refused(checkpoint):
    with pytest.raises(minimax_jax.InputError, match="load_format must be one of auto, dummy"):
        minimax_jax.load(checkpoint("m2"), load_format="random")
    for name in ("m2", "m3-mxfp8"):
        with pytest.raises(minimax_jax.InputError, match="fp8_activations needs weights in FP8 blocks"):
            minimax_jax.load(checkpoint(name), fp8_activations=True)
