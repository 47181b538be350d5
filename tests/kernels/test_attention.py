import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import empty_pages, write_pages, xla
from tests.kernels.paged import DIM, HEADS, KV_HEADS, attention, random_contents, scattered_cache


@pytest.fixture(params=[1, 2], ids=["a page a step", "two pages a step"])
def _pages_per_step(request, monkeypatch):
    monkeypatch.setattr(xla, "_pages_per_step", lambda: request.param)


@pytest.mark.usefixtures("_pages_per_step")
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.03)])
def test_decode_around_page_edges(dtype, tolerance):
    random, ends = np.random.RandomState(0), np.array([1, 127, 0, 128, 129, 640])
    sequences = random_contents(random, ends)
    cache, table = scattered_cache(sequences, dtype)
    q = random.randn(len(ends), HEADS, DIM).astype(dtype)
    out = jax.jit(lambda *args: xla.paged_decode(*args))(q, cache, table, ends)
    for row, (k, v, _) in enumerate(sequences):
        np.testing.assert_allclose(out[row], attention(q[row, None], k, v)[0] if len(k) else 0, atol=tolerance)


@pytest.mark.usefixtures("_pages_per_step")
def test_prefill_of_packed_sequences_with_gaps_and_cached_prefixes():
    random = np.random.RandomState(0)
    starts, lengths, context = np.array([[0, 3, 3, 140, 440], [1, 0, 130, 300, 5], [0, 0, 127, 300, 0]])
    sequences = random_contents(random, context + lengths)
    cache, table = scattered_cache(sequences)
    q, expected = np.full((450, HEADS, DIM), np.nan, np.float32), np.zeros((450, HEADS, DIM))
    for start, length, (k, v, _) in zip(starts, lengths, sequences, strict=True):
        q[start : start + length] = random.randn(length, HEADS, DIM)
        expected[start : start + length] = attention(q[start : start + length], k, v)
    out = jax.jit(lambda *args: xla.paged_prefill(*args))(q, cache, table, starts, lengths, context)
    np.testing.assert_allclose(out, expected, atol=1e-5)


def test_whole_sequences_longer_than_a_tile():
    random = np.random.RandomState(0)
    q, k, v = (random.randn(2, 300, heads, DIM).astype(np.float32) for heads in (HEADS, KV_HEADS, KV_HEADS))
    np.testing.assert_allclose(jax.jit(xla.causal_attention)(q, k, v), list(map(attention, q, k, v)), atol=1e-5)


def test_a_token_with_no_page_is_not_written():
    ones, nowhere = jnp.ones((1, KV_HEADS, DIM)), jnp.array([-1])
    assert not write_pages(empty_pages(2, KV_HEADS, DIM, jnp.float32), ones, ones, nowhere, nowhere).keys.any()
