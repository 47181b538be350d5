"""Sparse attention in plain XLA. Temporary memory is a tile's, whatever the context."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, Shaped

from pallas_kernels.attention.packing import Packing, locate_tokens, map_query_tiles
from pallas_kernels.attention.pages import PAGE_SIZE, Blocks, KVPages, Queries, gather, product_dtype, read_blocks
from pallas_kernels.attention.softmax import Keys, Visible, running_attention
from pallas_kernels.dispatch import with_cpu_form
from pallas_kernels.matmul.dense import einsum
from pallas_kernels.sparse.cpu import attend_by_block

SELECTION_TILE = 128
SELECTION_PAGES = 32
ATTENTION_TILE = 16


class Rule(NamedTuple):
    block_size: int
    top_blocks: int
    init_blocks: int
    local_blocks: int


def select_blocks(
    index_q: Float[Array, "tokens kv_heads index_dim"],
    index_keys: Shaped[Array, "pages 1 page_size index_dim"],
    packing: Packing,
    rule: Rule,
) -> Int[Array, "tokens kv_heads top_blocks"]:
    def select_tile(queries: Array, positions: Array, row: Array) -> Array:
        return _select(queries, positions, index_keys, packing.page_table[row], rule)

    tokens, kv_heads, _ = index_q.shape
    # A tile holds one sequence, so with a row for every token, as in decoding, a wider one would be padding.
    tile = 1 if tokens <= len(packing.starts) else min(SELECTION_TILE, tokens)
    nothing = jnp.full((tokens, kv_heads, rule.top_blocks), -1, jnp.int32)
    return map_query_tiles(select_tile, index_q, packing, tile, nothing)


@with_cpu_form(lax.optimization_barrier)
def _unfused(scores: Array) -> Array:
    """Fused with the maximum that follows it, a CPU's product runs at half its speed."""
    return scores


def _select(
    q: Float[Array, "tile kv_heads index_dim"],
    positions: Int[Array, " tile"],
    index_keys: Shaped[Array, "pages 1 page_size index_dim"],
    pages: Int[Array, " pages"],
    rule: Rule,
) -> Int[Array, "tile kv_heads top_blocks"]:
    """Score a span of keys at a time, keeping the best blocks so far."""
    count, dtype = min(SELECTION_PAGES, len(pages)), product_dtype(q, index_keys)
    span, top = count * PAGE_SIZE, rule.top_blocks
    own = (positions // rule.block_size)[:, None, None]

    def step(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        keys = gather(index_keys, (pages.at[index * count + jnp.arange(count)].get(mode="clip"),), index)
        scores = einsum("qd,kd->qk", q.reshape(-1, q.shape[-1]).astype(dtype), keys.reshape(span, -1).astype(dtype))
        scores = _unfused(scores).reshape(*q.shape[:2], -1, rule.block_size).max(-1)
        blocks = index * scores.shape[-1] + jnp.arange(scores.shape[-1], dtype=jnp.int32)
        # The only block that is partly in the future is the query's own, which is forced, so whole blocks can be
        # masked. Zeros are made alike because top_k tells their signs apart.
        forced = (blocks < rule.init_blocks) | (blocks > own - rule.local_blocks)
        scores = jnp.select([blocks > own, forced, scores == 0], [-jnp.inf, jnp.inf, 0.0], scores)
        # top_k prefers the earlier of equal entries, and the earlier blocks come first.
        scores, kept = lax.top_k(jnp.concatenate([best[0], scores], -1), top)
        blocks = jnp.broadcast_to(blocks, (*q.shape[:2], len(blocks)))
        return scores, jnp.take_along_axis(jnp.concatenate([best[1], blocks], -1), kept, -1)

    # Within the budget every block so far is chosen, and nothing needs scoring.
    steps = jnp.where(own.max() < top, 0, positions.max() // span + 1)
    shape, first = (*q.shape[:2], top), jnp.arange(top, dtype=jnp.int32)
    _, chosen = lax.fori_loop(0, steps, step, (jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)))
    return jnp.where(own < top, jnp.where(first <= own, first, -1), jnp.sort(chosen))


def sparse_attention(
    q: Queries, cache: KVPages, blocks: Blocks, packing: Packing, block_size: int, dtype: DTypeLike = "float32"
) -> Queries:
    rows, positions = locate_tokens(len(q), *packing.spans)
    blocks = jnp.where(blocks <= positions[:, None, None] // block_size, blocks, -1)
    arguments = q, cache, blocks, packing.page_table, rows, positions, block_size
    return (_prefill if len(q) > len(packing.starts) else _attend_by_token)(*arguments).astype(dtype)


@with_cpu_form(sparse_attention)
def sparse_verify(
    q: Queries, cache: KVPages, blocks: Blocks, packing: Packing, block_size: int, dtype: DTypeLike = "float32"
) -> Queries:
    """For rows of one width. Each step loads, for every row and KV head, one of the blocks that any token chose."""
    rows, (_, kv_heads, chosen), per_page = len(packing.starts), blocks.shape, PAGE_SIZE // block_size
    positions, product = locate_tokens(len(q), *packing.spans)[1].reshape(rows, 1, -1, 1), product_dtype(q, cache.keys)
    wanted, none = blocks.reshape(rows, -1, kv_heads, chosen).swapaxes(1, 2), packing.page_table.shape[1] * per_page
    ordered = jnp.sort(
        jnp.where((wanted < 0) | (wanted * block_size > positions), none, wanted).reshape(rows, kv_heads, -1)
    )
    union = jnp.sort(jnp.where(jnp.diff(ordered, prepend=-1) == 0, none, ordered))

    def load(step: Array) -> tuple[Keys, Keys, Visible]:
        block = union[:, :, step]
        pages = jnp.take_along_axis(packing.page_table, block // per_page, axis=1, mode="clip")
        k, v = read_blocks(cache, (pages, jnp.arange(kv_heads), block % per_page), step, product, block_size)
        block = block[..., None, None]
        return (
            k,
            v,
            (wanted == block).any(-1, keepdims=True) & (block * block_size + jnp.arange(block_size) <= positions),
        )

    queries = q.astype(product).reshape(rows, -1, *q.shape[1:])
    return running_attention(queries, kv_heads, (union < none).sum(-1).max(), load).reshape(q.shape).astype(dtype)


def _attend_by_token(
    q: Array, cache: KVPages, blocks: Array, page_table: Array, rows: Array, positions: Array, block_size: int
) -> Float32[Array, "tokens heads dim"]:
    """Tokens share no keys, so a tile is any run of them, and each step loads one block for every token and KV head."""
    tokens, kv_heads, chosen = blocks.shape
    tile, per_page, dtype = min(ATTENTION_TILE, tokens), PAGE_SIZE // block_size, product_dtype(q, cache.keys)

    def attend_tile(index: Array, out: Array) -> Array:
        # The last tile overlaps the one before it, and writes the same results there.
        first = jnp.minimum(index * tile, tokens - tile)
        queries, wanted, row, position = (
            lax.dynamic_slice_in_dim(x, first, tile) for x in (q, blocks, rows, positions)
        )

        def load(step: Array) -> tuple[Keys, Keys, Visible]:
            block = jnp.maximum(wanted[:, :, step], 0)
            pages = page_table.at[row[:, None], block // per_page].get(mode="clip")
            k, v = read_blocks(cache, (pages, jnp.arange(kv_heads), block % per_page), step, dtype, block_size)
            visible = block[..., None] * block_size + jnp.arange(block_size) <= position[:, None, None]
            return k, v, (visible & (wanted[:, :, step, None] >= 0))[:, :, None]

        steps = jnp.max(jnp.where(wanted >= 0, jnp.arange(1, chosen + 1), 0))
        new = running_attention(queries[:, None].astype(dtype), kv_heads, steps, load)[:, 0]
        return lax.dynamic_update_slice_in_dim(out, new, first, 0)

    end = jnp.max(jnp.where(positions >= 0, jnp.arange(1, tokens + 1), 0))
    return lax.fori_loop(0, -(-end // tile), attend_tile, jnp.zeros(q.shape, jnp.float32))


_prefill = with_cpu_form(attend_by_block)(_attend_by_token)
