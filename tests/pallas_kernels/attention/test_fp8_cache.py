import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import dispatch
from pallas_kernels.attention import empty_pages, paged_prefill, write_pages
from pallas_kernels.attention.pages import read_blocks
from pallas_kernels.sparse import select_blocks, sparse_attention
from tests.pallas_kernels.paged import HEADS, KV_HEADS, random_contents, scattered_cache

FORMATS = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2]


def written(rows, dtype):
    """Page 1 of a cache after the rows have gone into it as keys, and negated as values, followed by a dropped row."""
    x = np.float32([*rows, np.ones_like(rows[0])])[:, None]
    pages = np.array([1] * len(rows) + [-1])
    return jax.jit(lambda cache: write_pages(cache, x, -x, pages, np.arange(len(x))))(
        empty_pages(2, 1, x.shape[-1], dtype)
    )


def read_keys(cache):
    return np.asarray(read_blocks(cache, (1, 0, 0), jnp.int32(0), jnp.float32)[0])


@pytest.mark.parametrize("writer", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", FORMATS)
def test_the_bytes_are_those_of_ml_dtypes(dtype, writer, monkeypatch):
    monkeypatch.setattr(dispatch, "_takes_cpu_forms", lambda: writer == "cpu")
    random, limit = np.random.RandomState(0), float(ml_dtypes.finfo(dtype).max)
    x = np.float32(random.randn(100, 64) * 10.0 ** random.uniform(-6, 6, (100, 1)))
    cache = written(x, dtype)
    assert cache.keys.dtype == cache.values.dtype == dtype
    for stored, scales, given in [(cache.keys, cache.key_scales, x), (cache.values, cache.value_scales, -x)]:
        scales, found = np.asarray(scales)[1, 0, :100, None], np.asarray(stored).view(np.uint8)
        np.testing.assert_allclose(scales[:, 0], abs(x).max(1) / limit, rtol=1e-6)
        np.testing.assert_array_equal(found[1, 0, :100], (given / scales).astype(dtype).view(np.uint8))
        assert not found[0].any()
        assert not found[1, 0, 100:].any()


@pytest.mark.parametrize("dtype", FORMATS)
def test_large_tiny_and_zero_rows_read_back_finite(dtype):
    rows = np.float32([[0, 448, 465, -1e4], [0, 0, 0, 0], [465] * 4, [3e38, -3e38, 0, 0], [1e-38, 0, 0, 0]])
    np.testing.assert_allclose(read_keys(written(rows, dtype))[:5], rows, rtol=0.125, atol=1e-30)


@pytest.mark.parametrize(("dtype", "value"), [(ml_dtypes.float8_e4m3fn, 1.0), (ml_dtypes.float8_e4m3fnuz, 0.5)])
def test_the_dtype_alone_decides_what_a_byte_means(dtype, value):
    cache = empty_pages(2, 1, 4, dtype)
    cache = cache._replace(
        keys=jnp.asarray(np.full(cache.keys.shape, 0x38, np.uint8).view(dtype)), key_scales=cache.key_scales + 1
    )
    assert (read_keys(cache) == value).all()


def test_a_cache_that_hides_or_mixes_its_format_is_refused():
    cache, x, zero = empty_pages(1, 1, 4, jnp.float8_e4m3fn), np.ones((1, 1, 4), np.float32), np.zeros(1, int)
    for broken, k, message in [
        (cache._replace(keys=cache.keys.view(jnp.uint8), values=cache.values.view(jnp.uint8)), x, "Plain bytes"),
        (cache._replace(values=cache.values.view(jnp.float8_e4m3fnuz)), x, "must share one"),
        (cache._replace(key_scales=None), x, "need key and value scales"),
        (cache._replace(index_keys=cache.keys), x, "index keys must have 16 or 32 bits"),
        (cache, x.astype(ml_dtypes.float8_e4m3fnuz), "quantizes them itself"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_pages(broken, k, x, zero, zero)


@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("dtype", FORMATS[:2])
def test_attention_over_an_e4m3_cache_is_close_to_bfloat16(dtype, kind, record_property):
    random = np.random.RandomState(0)
    sequences, spans = random_contents(random, [4096], dim=128), np.array([[0], [64], [4032]])
    q, index_q = (random.randn(64, heads, 128).astype(jnp.bfloat16) for heads in (HEADS, KV_HEADS))

    def attend(dtype):
        cache, table = scattered_cache(sequences, dtype)
        if kind == "dense":
            return np.float64(jax.jit(paged_prefill)(q, cache, table, *spans)).ravel()
        return np.float64(
            sparse_attention(q, cache, select_blocks(index_q, cache, table, *spans), table, *spans)
        ).ravel()

    found, expected, norm = attend(dtype), attend(jnp.bfloat16), np.linalg.norm
    error, ratio = norm(found - expected) / norm(expected), norm(found) / norm(expected)
    cosine = found @ expected / norm(found) / norm(expected)
    record_property("error, cosine, norm ratio", [float(x) for x in (error, cosine, ratio)])
    assert 0.01 < error <= 0.04
    assert cosine >= 0.999
    assert abs(ratio - 1) <= 0.01
