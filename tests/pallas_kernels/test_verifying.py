"""The ops that verify drafts, in each of their versions, against float64."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import paged_verify
from pallas_kernels.lightning import lightning_commit, lightning_verify
from pallas_kernels.sparse import select_blocks, sparse_attention
from tests.interpreter import needs_pallas, race_free
from tests.pallas_kernels.forms import NATIVE, gpu_forms
from tests.pallas_kernels.paged import attention, random_contents, scattered_cache, stored_contents
from tests.pallas_kernels.sparse.test_sparse import RULE, expected_for, queries

INTERPRETED = [pytest.mark.interpreted, needs_pallas]


@pytest.fixture(params=["xla", "xla for a GPU", NATIVE, pytest.param("pallas", marks=INTERPRETED)])
def kernels(request):
    with {"xla for a GPU": gpu_forms, "pallas": race_free}.get(request.param, contextlib.nullcontext)():
        yield request.param.split()[0]


@pytest.mark.parametrize(("stored", "heads", "window"), [("bfloat16", 3, 1000), ("float8_e4m3fn", 16, 100)])
def test_attention_with_a_window_short_rows_and_nan_in_unwritten_positions(kernels, stored, heads, window):
    """Four tokens of sixteen heads are more than one read of a page serves."""
    random, totals, counts = np.random.RandomState(0), [258, 2, 1], [4, 2, 0]
    cache, table = scattered_cache(random_contents(random, totals, 128, kv_heads=1), stored, width=5)
    q = random.randn(3, 4, heads, 128).astype(jnp.bfloat16)
    ends = np.array([[255, 256, 257, 258], [1, 2, 0, 0], [0, 0, 0, 0]])
    out, expected = np.asarray(paged_verify(q, cache, table, ends, ends - window, kernels=kernels)), np.zeros(q.shape)
    for row in range(2):
        allowed = np.arange(totals[row]) >= ends[row, : counts[row], None, None] - window
        expected[row, : counts[row]] = attention(
            q[row, : counts[row]], *stored_contents(cache, table[row], totals[row]), allowed
        )
    assert np.linalg.norm(out - expected) < 0.006 * np.linalg.norm(expected)
    assert not out[ends == 0].any()


def test_each_drafted_token_attends_to_its_own_blocks(forms):
    random, spans = np.random.RandomState(0), np.array([[0, 4, 8, 12], [4, 0, 2, 4], [254, 0, 5, 94]])
    sequences, (q, index_q) = random_contents(random, spans[1] + spans[2]), queries(random, 16)
    (cache, table), (expected_blocks, expected) = (
        scattered_cache(sequences),
        expected_for(sequences, q, index_q, spans, RULE),
    )
    np.testing.assert_array_equal(blocks := select_blocks(index_q, cache, table, *spans, **RULE), expected_blocks)
    np.testing.assert_allclose(
        sparse_attention(q, cache, blocks, table, *spans, block_size=16, uniform=True), expected, atol=1e-5
    )


def test_lightning_gives_every_output_and_then_keeps_only_the_accepted_tokens(kernels):
    """In place, from zeros, from a row that must stay, and as padding."""
    random, slopes = np.random.RandomState(0), np.float32([5e-5, 0.7])
    (q, k, v), pool = random.randn(3, 4, 3, 2, 128).astype(jnp.bfloat16), np.float32(random.randn(4, 2, 128, 128))
    initial, final, counts = np.int32([[0, -1, 2, -1], [0, 1, 3, -1], [3, 1, 2, 0]])
    outputs, states = np.zeros(q.shape), np.float64(pool)
    for row in range(4):
        state = np.float64(pool[initial[row]]) * (initial[row] >= 0)
        for place in range(3):
            query, key, value = (np.float64(x[row, place]) for x in (q, k, v))
            state = np.exp(-np.float64(slopes))[:, None, None] * state + key[:, :, None] * value[:, None]
            outputs[row, place] = np.einsum("hd,hde->he", query, state)
            if place + 1 == counts[row]:
                states[final[row]] = state
    np.testing.assert_allclose(lightning_verify(q, k, v, slopes, pool, initial, kernels=kernels), outputs, atol=2e-4)
    k[np.arange(3) >= counts[:, None]] = np.nan
    committed = jax.device_get(lightning_commit(k, v, slopes, pool, initial, final, counts, kernels=kernels))
    np.testing.assert_allclose(committed, states, atol=1e-5)
    np.testing.assert_array_equal(committed[2], pool[2])
