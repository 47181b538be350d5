"""Both versions of the QK norm, RoPE and cache write, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import empty_pages
from pallas_kernels.attention.pages import number_format
from pallas_kernels.rope import HeadLayout, Norms, rotate_and_cache
from tests.pallas_kernels.forms import every_version, running

POSITIONS, PAGES = np.array([0, 127, 5, 1000, 7]), np.array([2, 0, -1, 1, 3])
WRITTEN = [0, 1, 3]
ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11, "float8_e4m3fn": 2**-4, "float8_e5m2": 2**-3}


def expected_parts(projected, norms, layout):
    parts = np.split(np.float64(projected).reshape(5, -1, 128), np.cumsum([n for n, _ in layout.shapes])[:-1], axis=1)
    half = layout.rotary_dim // 2
    turn = np.exp(1j * POSITIONS[:, None, None] * layout.theta ** -(np.arange(half) / half))
    for index, (x, weight) in enumerate(zip(parts, norms.weights, strict=False)):
        if weight is not None:
            axes = -1 if norms.squares is None else (-2, -1)
            x *= (np.mean(x**2, axes, keepdims=True) + layout.eps) ** -0.5 * (layout.offset + weight.reshape(-1, 128))
        if index != 2:
            pairs = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
            x[..., : 2 * half] = np.concatenate([pairs.real, pairs.imag], -1)
    return parts


@every_version
@pytest.mark.parametrize(
    ("norm", "index_dim", "rotary_dim", "dtype", "stored"),
    [
        ("none", 0, 128, "float16", "float8_e5m2"),
        ("whole", 0, 64, "bfloat16", "bfloat16"),
        ("head", 128, 64, "bfloat16", "float8_e4m3fn"),
    ],
)
def test_queries_and_cache_are_within_their_rounding(kernels, norm, index_dim, rotary_dim, dtype, stored):
    layout = HeadLayout(
        2, 2 - bool(index_dim), 128, index_dim, rotary_dim, 1e4, 1e-2, float(norm == "head"), dtype, shards=3
    )
    rng, heads = np.random.default_rng(0), sum(count for count, _ in layout.shapes)
    projected = np.float32(rng.normal(size=(5, heads, 128)) * rng.uniform(0.1, 3, (5, heads, 1)))
    norms = Norms(*np.float32(rng.uniform(0.5, 2, (4 * (norm == "head"), 128))))
    if norm == "whole":
        norms = Norms(*np.float32(rng.uniform(0.5, 2, (2, 256))), squares=3 * (projected**2).sum(-1))
    cache = empty_pages(3, layout.kv_heads, 128, stored, index_dim=index_dim, index_dtype=dtype)
    with running(kernels):
        arguments = projected.reshape(5, -1), cache, PAGES, POSITIONS, norms, layout
        queries, cache = jax.device_get(rotate_and_cache(*arguments, kernels=kernels))

    def check(actual, expected, dtype):
        # A float32 angle at position 1,000 is good to 1e-4.
        room = ROUNDING[dtype] * np.abs(expected) + 2e-4 * np.abs(expected).max(-1, keepdims=True)
        assert (np.abs(np.float64(actual) - expected) <= room).all()

    q, k, v, *index = expected_parts(projected, norms, layout)
    for actual, expected in zip(queries, (q, *index[:1]), strict=True):
        assert actual.dtype == jnp.dtype(dtype)
        check(actual, expected, dtype)
    held = [(cache.keys, cache.key_scales, k), (cache.values, cache.value_scales, v)]
    for values, scales, expected in held + [(cache.index_keys, None, each) for each in index[1:]]:
        numbers = np.float64(values.view(number_format(values))) * (1 if scales is None else scales[..., None])
        check(
            numbers[PAGES[WRITTEN], :, POSITIONS[WRITTEN] % 128],
            expected[WRITTEN],
            np.dtype(number_format(values)).name,
        )
        assert numbers.any(axis=(1, 3)).sum() == len(WRITTEN)


def test_arrays_that_do_not_suit_the_layout_are_refused():
    layout = HeadLayout(2, 1, 128, 0, 64, 1e4, 1e-6, 0.0, "bfloat16")
    for features, kv_heads, message in [(384, 1, r"must be \[5, 512\]"), (512, 2, "does not suit")]:
        cache = empty_pages(1, kv_heads, 128, "bfloat16")
        with pytest.raises(ValueError, match=message):
            rotate_and_cache(jnp.zeros((5, features)), cache, PAGES, POSITIONS, Norms(), layout)
