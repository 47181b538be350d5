"""Dense attention in plain XLA. No tokens-by-tokens matrix is ever built."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.attention import cpu
from pallas_kernels.attention.packing import Bounds, Packing, PerRow, map_query_tiles
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, Queries, product_dtype, read_blocks
from pallas_kernels.attention.softmax import MASKED, Keys, Running, Visible, running_attention
from pallas_kernels.dispatch import with_cpu_form
from pallas_kernels.matmul.dense import einsum

QUERY_TILE = 128
PAGES_PER_STEP = 8


def paged_decode(
    q: Queries, cache: KVPages, page_table: Int[Array, "rows pages"], ends: PerRow, dtype: DTypeLike = jnp.float32
) -> Float[Array, "rows heads dim"]:
    """Attend from each row's newest token to the first `ends[row]` positions of its pages."""
    return _decode(q, cache, page_table, ends).astype(dtype)


@with_cpu_form(cpu.paged_decode)
def _decode(q: Queries, cache: KVPages, page_table: Array, ends: PerRow) -> Float32[Array, "rows heads dim"]:
    return _attend(q[:, None], cache, page_table, Bounds.up_to(ends[:, None]))[:, 0]


@with_cpu_form(functools.partial(cpu.paged_attention, tile=QUERY_TILE))
def paged_prefill(q: Queries, cache: KVPages, packing: Packing) -> Float32[Array, "tokens heads dim"]:
    """Attend causally from packed sequences whose keys and values are already in their pages. Gaps get zeros."""

    def attend_tile(queries: Array, positions: Array, row: Array) -> Array:
        return _attend(queries[None], cache, packing.page_table[row][None], Bounds.up_to(positions[None] + 1))[0]

    tile = min(QUERY_TILE, len(q))
    return map_query_tiles(attend_tile, q, packing, tile, jnp.zeros(q.shape, jnp.float32))


def paged_verify(
    q: Float[Array, "rows width heads dim"],
    cache: KVPages,
    page_table: Int[Array, "rows pages"],
    bounds: Bounds,
    dtype: DTypeLike = jnp.float32,
) -> Float[Array, "rows width heads dim"]:
    return with_cpu_form(cpu.paged_verify)(_attend)(q, cache, page_table, bounds).astype(dtype)


def _attend(
    q: Float[Array, "rows queries heads dim"], cache: KVPages, page_table: Int[Array, "rows pages"], bounds: Bounds
) -> Float32[Array, "rows queries heads dim"]:
    """The loop takes only the pages that are seen, however wide the page table is."""
    count, kv_heads = min(PAGES_PER_STEP, page_table.shape[1]), cache.keys.shape[1]
    span, dtype, (first, seen) = count * PAGE_SIZE, product_dtype(q, cache.keys), bounds.pages()

    def load(step: Array) -> tuple[Keys, Keys, Visible]:
        start = first[:, None] + step * count
        pages = jnp.take_along_axis(page_table, start + jnp.arange(count), axis=1, mode="clip")
        k, v = (x.swapaxes(1, 2).reshape(len(q), kv_heads, span, -1) for x in read_blocks(cache, (pages,), step, dtype))
        return k, v, bounds.contain(start * PAGE_SIZE + jnp.arange(span))[:, None]

    return running_attention(q.astype(dtype), kv_heads, -(-seen.max() // count), load)


@with_cpu_form(lambda heads: (math.gcd(heads, 8), 256, 256))
def _encoder_tile(heads: int) -> tuple[int, int, int]:
    """Heads, queries and keys. A CPU's scores must stay in its cache."""
    return heads, 1024, 1024


def encoder_attention(q: Array, k: Array, v: Array, length: Int[Array, ""]) -> Float32[Array, "heads tokens dim"]:
    """Rows from `length` on mean nothing."""
    heads, tokens, dim = q.shape
    together, height, width = (
        min(size, most) for size, most in zip(_encoder_tile(heads), (heads, tokens, tokens), strict=True)
    )
    dtype, tiles = product_dtype(q, k), -(-length // height)
    q, k, v = (
        jnp.pad(x.astype(dtype), ((0, 0), (0, -tokens % size), (0, 0)))
        for x, size in ((q, height), (k, width), (v, width))
    )

    def attend_tile(index: Array, out: Array) -> Array:
        head, first = index // tiles * together, index % tiles * height
        queries = lax.dynamic_slice(q, (head, first, 0), (together, height, dim))[:, None]

        def meet(step: Array, running: Running, visible: Array | None = None) -> Running:
            keys, values = (lax.dynamic_slice(x, (head, step * width, 0), (together, width, dim)) for x in (k, v))
            return running.meet(queries, keys, values, visible)

        last = (length - 1) // width
        running = lax.fori_loop(0, last, meet, Running.start(queries.shape))
        running = meet(last, running, (last * width + jnp.arange(width) < length)[None])
        return lax.dynamic_update_slice(out, running.result()[:, 0], (head, first, 0))

    return lax.fori_loop(0, heads // together * tiles, attend_tile, jnp.zeros(q.shape, jnp.float32))[:, :tokens]


def causal_attention(
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads dim"],
    blocks: Int[Array, "batch length kv_heads chosen"] | None = None,
    block_size: int = PAGE_SIZE,
    positions: Int[Array, "batch length"] | None = None,
) -> Float32[Array, "batch length heads dim"]:
    """Attend within whole sequences, or only to each query's `blocks` of them. This version is differentiable.

    Given each token's place in its sequence, or -1 for padding, a row may hold several sequences end to end.
    """
    batch, length, heads, dim = q.shape
    tile, kv_heads, index = min(QUERY_TILE, length), k.shape[2], jnp.arange(length)
    places = jnp.broadcast_to(index, (batch, length)) if positions is None else positions

    def in_tiles(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % tile)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, -1, tile, *x.shape[2:]).swapaxes(0, 1)

    def attend(width: int, first: Array, place: Array, queries: Array, chosen: Array | None) -> Array:
        """To the `width` keys that end with the tile's own."""
        start = jnp.clip(first + tile - width, 0, length - width) if width < length else 0
        keys, values, key_places = (lax.dynamic_slice_in_dim(x, start, width, axis=1) for x in (k, v, places))
        scores = einsum("bqhgd,bkhd->bhgqk", queries.reshape(batch, tile, kv_heads, -1, dim), keys) * dim**-0.5
        back = first + jnp.arange(tile)[:, None] - (start + jnp.arange(width))
        visible = (back >= 0) & (back <= place[:, None, None, :, None])
        if chosen is not None:
            wanted = (chosen.swapaxes(1, 2)[..., None] == jnp.arange(-(-length // block_size))).any(axis=-2)
            visible &= jax.vmap(lambda row, at: row[..., at // block_size])(wanted, key_places)[:, :, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, MASKED))
        return einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), values.swapaxes(1, 2))

    @jax.checkpoint
    def attend_tile(arguments: tuple[Array, Array, Array, Array | None]) -> Array:
        if length <= 2 * tile:
            return attend(length, *arguments)
        # Without its own checkpoint, the near branch would fill the far one's residuals with zeros.
        near, far = (jax.checkpoint(functools.partial(attend, width)) for width in (2 * tile, length))
        # Short sequences that are packed together look back no further than the tile before.
        _, place, *_ = arguments
        return lax.cond((place <= tile + jnp.arange(tile)).all(), near, far, *arguments)

    out = lax.map(attend_tile, (index[::tile], *jax.tree.map(in_tiles, (places, q, blocks))))
    return out.transpose(1, 0, 4, 2, 3, 5).reshape(batch, -1, heads, dim)[:, :length]
