"""Small heads and blocks in float32, which only the XLA version takes, and the checks of the arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import empty_pages
from pallas_kernels.sparse import select_blocks, sparse_attention, xla
from tests.pallas_kernels.paged import DIM, HEADS, KV_HEADS, attention, random_contents, scattered_cache

RULE = {"block_size": 16, "top_blocks": 4}


def best_blocks(index_q, index_k, position, block_size, top_blocks, init_blocks=0, local_blocks=1):
    """One KV group's choice at one position, by sorting."""
    scores, own = np.float64(index_k[: position + 1, 0]) @ index_q, position // block_size

    def rank(block):
        forced = block < init_blocks or block > own - local_blocks
        return (not forced, -scores[block * block_size : (block + 1) * block_size].max(), block)

    chosen = sorted(sorted(range(own + 1), key=rank)[:top_blocks])
    return chosen + [-1] * (top_blocks - len(chosen))


def expected_for(sequences, q, index_q, spans, rule):
    blocks, out = np.full((len(q), KV_HEADS, rule["top_blocks"]), -1), np.zeros(q.shape)
    for (k, v, index_k), (start, length, context) in zip(sequences, np.transpose(spans), strict=True):
        own = slice(start, start + length)
        for offset, head in np.ndindex(length, KV_HEADS):
            blocks[start + offset, head] = best_blocks(index_q[start + offset, head], index_k, context + offset, **rule)
        allowed = (blocks[own, :, :, None] == np.arange(len(k)) // rule["block_size"]).any(2)
        out[own] = attention(q[own], k, v, allowed)
    return blocks, out


def run(sequences, q, index_q, spans, rule):
    cache, table = scattered_cache(sequences)
    blocks = select_blocks(index_q, cache, table, *spans, **rule)
    return blocks, sparse_attention(q, cache, blocks, table, *spans, block_size=rule["block_size"])


def queries(random, tokens):
    return (random.randn(tokens, heads, DIM).astype(np.float32) for heads in (HEADS, KV_HEADS))


@pytest.fixture(autouse=True, scope="module")
def _short_spans():
    """So that a few hundred tokens take several steps of the selection's loop."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xla, "SELECTION_PAGES", 2)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize(
    "rule",
    [RULE, {"block_size": 128, "top_blocks": 2}, RULE | {"top_blocks": 5, "init_blocks": 1, "local_blocks": 2}],
    ids=str,
)
def test_packed_prefill_with_gaps_prefixes_and_nan_in_unused_memory(rule, forms):
    random = np.random.RandomState(0)
    spans = np.array([[2, 5, 5, 140, 440], [1, 0, 130, 300, 5], [0, 0, 127, 300, 0]])
    sequences, (q, index_q) = random_contents(random, spans[1] + spans[2]), queries(random, 450)
    expected_blocks, expected = expected_for(sequences, q, index_q, spans, rule)
    gaps = expected_blocks[:, 0, 0] < 0
    q[gaps] = index_q[gaps] = np.nan

    blocks, out = run(sequences, q, index_q, spans, rule)
    np.testing.assert_array_equal(blocks, expected_blocks)
    np.testing.assert_allclose(out, expected, atol=1e-5)
    assert np.abs(out[140:440] - attention(q[140:440], *sequences[3][:2])).max() > 0.1


def test_decode_around_block_page_and_budget_edges(forms):
    random, totals = np.random.RandomState(0), np.array([0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 600])
    spans = np.array([np.arange(len(totals)), totals > 0, np.maximum(totals - 1, 0)])
    arguments = random_contents(random, totals), *queries(random, len(totals)), spans, RULE
    (blocks, out), (expected_blocks, expected) = run(*arguments), expected_for(*arguments)
    np.testing.assert_array_equal(blocks, expected_blocks)
    np.testing.assert_allclose(out, expected, atol=1e-5)


@pytest.mark.parametrize("tokens", [1, 200], ids=["decode", "prefill"])
def test_each_group_has_its_own_blocks_and_ties_go_to_the_earliest(tokens):
    random = np.random.RandomState(0)
    (sequence,), (q, index_q) = random_contents(random, [600]), queries(random, tokens)
    # All other scores are zeros, of either sign. Block 20 lies in a later step of the loop than the rest.
    sequence.index_k[:] = np.sign(sequence.index_k) * 0.0
    index_q[:] = np.eye(KV_HEADS, DIM)
    sequence.index_k[[5 * 16, 7 * 16, 9 * 16, 20 * 16], 0, 0] = 1
    sequence.index_k[20 * 16 + 3, 0, 1] = 1
    blocks, _ = run([sequence], q, index_q, np.array([[0], [tokens], [600 - tokens]]), RULE)
    assert blocks[-1].tolist() == [[5, 7, 9, 37], [0, 1, 20, 37]]


@pytest.mark.parametrize("tokens", [1, 3], ids=["decode", "prefill"])
def test_negative_blocks_are_skipped_wherever_they_stand(tokens):
    random = np.random.RandomState(0)
    (sequence,), (q, _) = random_contents(random, [256]), queries(random, tokens)
    cache, table = scattered_cache([sequence])
    blocks = np.array([[[-1, 3, -1], [-1, -1, -1]]] * tokens)
    out = sparse_attention(q, cache, blocks, table, *np.array([[0], [tokens], [256 - tokens]]), block_size=16)
    expected = np.concatenate([attention(each[None], sequence.k[48:64], sequence.v[48:64]) for each in q])
    np.testing.assert_allclose(out[:, :3], expected[:, :3], atol=1e-5)
    assert not out[:, 3:].any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn])
def test_prefill_needs_no_more_temporary_memory_at_64k_than_at_4k(dtype):
    def prefill(q, index_q, cache, *tables):
        return sparse_attention(q, cache, select_blocks(index_q, cache, *tables), *tables)

    def temporary_bytes(pages):
        cache = jax.eval_shape(lambda: empty_pages(pages, 4, 128, dtype, index_dim=128))
        q, index_q = (jax.ShapeDtypeStruct((512, heads, 128), jnp.bfloat16) for heads in (64, 4))
        tables = np.zeros((1, pages), np.int32), *np.zeros((3, 1), np.int32)
        return jax.jit(prefill).lower(q, index_q, cache, *tables).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(512) < 1.05 * temporary_bytes(32)


def test_bad_arguments_are_named():
    cache, (q, index_q) = empty_pages(1, KV_HEADS, DIM, jnp.float32, index_dim=DIM), queries(np.random, 3)
    tables, blocks = (np.zeros((1, 1), int), *np.zeros((3, 1), int)), np.zeros((3, KV_HEADS, 2), int)
    for call, message in [
        (lambda: select_blocks(index_q, cache, *tables, block_size=48), "must divide the page size"),
        (lambda: select_blocks(index_q, cache, *tables, top_blocks=2, init_blocks=2), "must cover init_blocks"),
        (lambda: select_blocks(index_q[..., :4], cache, *tables), "index_q must be"),
        (lambda: select_blocks(index_q, cache._replace(index_keys=None), *tables), "no index keys"),
        (lambda: select_blocks(index_q, cache, *tables, kernels="cuda"), "kernels must be"),
        (lambda: select_blocks(index_q, cache, tables[0] * 1.0, *tables[1:]), "must hold integers"),
        (lambda: sparse_attention(q.astype(np.int32), cache, blocks, *tables), "q must be non-empty and float32"),
        (lambda: sparse_attention(q[:, :5], cache, blocks, *tables), "multiple of 2 heads"),
        (lambda: sparse_attention(q, cache, blocks[:, :1], *tables), "blocks must be"),
        (lambda: sparse_attention(q, cache, blocks, np.zeros((2, 1), int), *tables[1:]), "page_table must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
