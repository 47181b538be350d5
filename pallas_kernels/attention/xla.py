"""Attention in plain XLA. Scores and softmax are float32, and no tokens-by-tokens matrix is ever built."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, read_pages
from pallas_kernels.matmul.dense import einsum

QUERY_TILE = 128
# Finite, so that a row with nothing to see gives zeros and not NaN.
MASKED = -1e30


def paged_decode(
    q: Float[Array, "rows heads dim"],
    cache: KVPages,
    page_table: Int[Array, "rows pages"],
    ends: Int[Array, " rows"],
) -> Float32[Array, "rows heads dim"]:
    """Attend from each row's newest token to the first `ends[row]` positions of its pages."""
    return _attend(q[:, None], (ends - 1)[:, None], cache, page_table, ends)[:, 0]


def paged_prefill(
    q: Float[Array, "tokens heads dim"],
    cache: KVPages,
    page_table: Int[Array, "rows pages"],
    starts: Int[Array, " rows"],
    lengths: Int[Array, " rows"],
    context: Int[Array, " rows"],
) -> Float32[Array, "tokens heads dim"]:
    """Attend causally from packed sequences whose keys and values are already in their pages.

    Row r owns `lengths[r]` tokens from `starts[r]` on, which follow `context[r]` earlier ones. Other tokens get zeros.
    """
    tokens = q.shape[0]
    tile = min(QUERY_TILE, tokens)
    q = jnp.pad(q, ((0, tile), (0, 0), (0, 0)))
    tiles = -(-lengths // tile)
    tile_ends = jnp.cumsum(tiles)

    def attend_tile(index: Array, out: Array) -> Array:
        row = jnp.sum(tile_ends <= index)
        offset = (index - tile_ends[row] + tiles[row]) * tile
        first, local = starts[row] + offset, offset + jnp.arange(tile)
        end = context[row] + jnp.minimum(offset + tile, lengths[row])
        queries = lax.dynamic_slice_in_dim(q, first, tile)
        new = _attend(queries[None], (context[row] + local)[None], cache, page_table[row][None], end[None])[0]
        # A tile may run past its sequence. Those tokens get zeros, and their own tile comes later.
        return lax.dynamic_update_slice_in_dim(out, jnp.where((local < lengths[row])[:, None, None], new, 0), first, 0)

    return lax.fori_loop(0, tile_ends[-1], attend_tile, jnp.zeros(q.shape, jnp.float32))[:tokens]


def _pages_per_step() -> int:
    """A CPU wants a step's pages to stay in its cache, and a GPU wants few steps."""
    return 1 if jax.default_backend() == "cpu" else 8


def _attend(
    q: Float[Array, "rows queries heads dim"],
    positions: Int[Array, "rows queries"],
    cache: KVPages,
    page_table: Int[Array, "rows pages"],
    ends: Int[Array, " rows"],
) -> Float32[Array, "rows queries heads dim"]:
    """A running softmax over pages, which stops at the longest live row however wide the page table is."""
    rows, queries, heads, dim = q.shape
    count = min(_pages_per_step(), page_table.shape[1])
    span = count * PAGE_SIZE
    dtype = jnp.promote_types(q.dtype, cache.dtype)
    q = q.reshape(rows, queries, cache.keys.shape[1], -1, dim).transpose(0, 2, 3, 1, 4).astype(dtype)

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, peak, total = carry
        k, v = read_pages(cache, page_table.at[:, index * count + jnp.arange(count)].get(mode="clip"))
        key_positions = index * span + jnp.arange(span)
        visible = (key_positions <= positions[..., None])[:, None, None]
        # A zero weight would not cancel a NaN left in an unwritten position.
        v = jnp.where((key_positions < ends[:, None])[:, None, :, None], v, 0)

        scores = jnp.where(visible, einsum("bhgqd,bhkd->bhgqk", q, k.astype(dtype)) * dim**-0.5, MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, shrink = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        out = shrink * out + einsum("bhgqk,bhkd->bhgqd", weights.astype(dtype), v.astype(dtype))
        return out, new_peak, shrink * total + weights.sum(-1, keepdims=True)

    column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = (jnp.zeros(q.shape, jnp.float32), column + MASKED, column)
    out, _, total = lax.fori_loop(0, -(-ends.max() // span), step, start)
    return (out / jnp.maximum(total, 1)).transpose(0, 3, 1, 2, 4).reshape(rows, queries, heads, dim)


def causal_attention(
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads dim"],
) -> Float32[Array, "batch length heads dim"]:
    """Attend within whole sequences, with no cache. Unlike the paged functions, this one is differentiable."""
    batch, length, heads, dim = q.shape
    tile = min(QUERY_TILE, length)
    q = jnp.pad(q, ((0, 0), (0, -length % tile), (0, 0), (0, 0))).reshape(
        batch, -1, tile, k.shape[2], heads // k.shape[2], dim
    )

    @jax.checkpoint
    def attend_tile(index: Array) -> Array:
        scores = einsum("bqhgd,bkhd->bhgqk", q[:, index], k) * dim**-0.5
        visible = jnp.arange(length) <= index * tile + jnp.arange(tile)[:, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, MASKED))
        return einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v.swapaxes(1, 2))

    out = lax.map(attend_tile, jnp.arange(q.shape[1]))
    return out.transpose(1, 0, 4, 2, 3, 5).reshape(batch, -1, heads, dim)[:, :length]
