import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import xla
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, storage_dtype, write_pages

HEADS, KV_HEADS, DIM = 6, 2, 16


def reference(q, k, v):
    """The last `len(q)` positions of one sequence, in float64."""
    k, v = (np.float64(x).repeat(HEADS // KV_HEADS, 1) for x in (k, v))
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", np.float64(q), k) / DIM**0.5), len(k) - len(q))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def scattered_cache(random, totals, dtype):
    """Random sequences on shuffled pages, with NaN in every position that they do not fill."""
    table = random.permutation(len(totals) * 5).reshape(-1, 5)
    empty = jnp.full((table.size, KV_HEADS, PAGE_SIZE, DIM), jnp.nan, dtype).view(storage_dtype(dtype))
    sequences = [random.randn(2, total, KV_HEADS, DIM).astype(np.float32) for total in totals]
    positions = np.concatenate([np.arange(total) for total in totals])
    pages = table[np.repeat(np.arange(len(totals)), totals), positions // PAGE_SIZE]
    return write_pages(KVPages(empty, empty), *np.concatenate(sequences, 1), pages, positions), table, sequences


@pytest.fixture(params=[1, 2], ids=["a page a step", "two pages a step"])
def _pages_per_step(request, monkeypatch):
    monkeypatch.setattr(xla, "_pages_per_step", lambda: request.param)


@pytest.mark.usefixtures("_pages_per_step")
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.03)])
def test_decode_around_page_edges(dtype, tolerance):
    random, ends = np.random.RandomState(0), np.array([1, 127, 0, 128, 129, 640])
    cache, table, sequences = scattered_cache(random, ends, dtype)
    q = random.randn(len(ends), HEADS, DIM).astype(dtype)
    out = jax.jit(lambda *args: xla.paged_decode(*args))(q, cache, table, ends)
    for row, (k, v) in enumerate(sequences):
        np.testing.assert_allclose(out[row], reference(q[row, None], k, v)[0] if len(k) else 0, atol=tolerance)


@pytest.mark.usefixtures("_pages_per_step")
def test_prefill_of_packed_sequences_with_gaps_and_cached_prefixes():
    random = np.random.RandomState(0)
    starts, lengths, context = np.array([[0, 3, 3, 140, 440], [1, 0, 130, 300, 5], [0, 0, 127, 300, 0]])
    cache, table, sequences = scattered_cache(random, context + lengths, jnp.float32)
    q, expected = np.full((450, HEADS, DIM), np.nan, np.float32), np.zeros((450, HEADS, DIM))
    for start, length, (k, v) in zip(starts, lengths, sequences, strict=True):
        q[start : start + length] = random.randn(length, HEADS, DIM)
        expected[start : start + length] = reference(q[start : start + length], k, v)
    out = jax.jit(lambda *args: xla.paged_prefill(*args))(q, cache, table, starts, lengths, context)
    np.testing.assert_allclose(out, expected, atol=1e-5)


def test_whole_sequences_longer_than_a_tile():
    random = np.random.RandomState(0)
    q, k, v = (random.randn(2, 300, heads, DIM).astype(np.float32) for heads in (HEADS, KV_HEADS, KV_HEADS))
    np.testing.assert_allclose(jax.jit(xla.causal_attention)(q, k, v), list(map(reference, q, k, v)), atol=1e-5)


def test_a_token_with_no_page_is_not_written():
    zeros, ones = jnp.zeros((2, KV_HEADS, PAGE_SIZE, DIM)), jnp.ones((1, KV_HEADS, DIM))
    assert not np.any(write_pages(KVPages(zeros, zeros), ones, ones, jnp.array([-1]), jnp.array([-1])))
