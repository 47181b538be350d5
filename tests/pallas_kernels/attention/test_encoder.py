"""Both versions of a vision tower's attention against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import encoder_attention
from tests.pallas_kernels.forms import every_version, running


def attend(kernels, shape, length, dtype):
    q, k, v = np.random.default_rng(0).normal(size=(3, *shape)).astype(dtype)
    shares = np.exp(np.float64(q[:, :length]) @ np.float64(k[:, :length]).mT / shape[2] ** 0.5)
    expected = shares @ np.float64(v[:, :length]) / shares.sum(-1, keepdims=True)
    q[:, length:] = k[:, length:] = v[:, length:] = np.nan
    with running(kernels):
        out = np.asarray(encoder_attention(q, k, v, length, kernels=kernels))
    assert not out[:, length:].any()
    return np.linalg.norm(out[:, :length] - expected) / max(np.linalg.norm(expected), 1)


@every_version
@pytest.mark.parametrize(
    ("shape", "length"), [((2, 256, 80), 100), ((1, 640, 80), 512), ((1, 256, 80), 0), ((2, 256, 24), 200)]
)
def test_padding_reaches_nothing(kernels, shape, length):
    assert attend(kernels, shape, length, jnp.bfloat16) < 0.005


def test_float32_over_several_tiles_of_any_size():
    assert attend("xla", (3, 1100, 10), 1030, jnp.float32) < 1e-6


def test_no_matrix_of_all_scores_is_made():
    q = jax.ShapeDtypeStruct((1, 16384, 80), jnp.float32)
    assert jax.jit(encoder_attention).lower(q, q, q, 9).compile().memory_analysis().temp_size_in_bytes < 2**25
