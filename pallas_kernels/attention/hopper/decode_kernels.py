"""Decoding and verifying, split along the context.

`StreamK` gives each block of `attention_splits` a stretch of the live pages of all pairs of a row and a KV head. For
each pair that its stretch meets, a block runs `attend_pages`, whose file gives the tiling, and writes a partial result.
`merge_splits` then joins each pair's slots. To verify, the tokens of a row are taken for one wide group.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import dispatch
from pallas_kernels.attention.hopper.merge_kernel import merge_splits
from pallas_kernels.attention.hopper.page_loop import Scalar, Scratch, attend_pages, in_groups, store_transposed
from pallas_kernels.attention.packing import Bounds
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages
from pallas_kernels.attention.tiles import HEAD_DIM, MAX_COLUMNS, TILES
from pallas_kernels.common.mosaic import WGMMA, Interpret, Ref, kernel, store_small
from pallas_kernels.common.stream_k import StreamK
from pallas_kernels.dispatch import launcher


def paged_decode(
    q: Array, cache: KVPages, page_table: Array, ends: Array, dtype: DTypeLike = jnp.float32
) -> Float[Array, "rows heads dim"]:
    return launcher(functools.partial(_launch, dtype))(q, cache, page_table, ends, None)


def paged_verify(
    q: Array, cache: KVPages, page_table: Array, bounds: Bounds, dtype: DTypeLike = jnp.float32
) -> Float[Array, "rows width heads dim"]:
    """A row that has more than `MAX_COLUMNS` queries for a KV head becomes several."""
    (rows, width, heads, _), kv_heads = q.shape, cache.keys.shape[1]
    group = heads // kv_heads
    parts = pl.cdiv(width, MAX_COLUMNS[cache.dtype.itemsize] // group)
    size = pl.cdiv(width, parts)

    def in_parts(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, parts * size - width)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows * parts, size, *x.shape[2:])

    q = in_parts(q).reshape(-1, size, kv_heads, group, HEAD_DIM).swapaxes(1, 2).reshape(rows * parts, -1, HEAD_DIM)
    bounds = Bounds(*(jnp.pad(in_parts(x).repeat(group, 1), ((0, 0), (0, -size * group % 8))) for x in bounds))
    out = launcher(functools.partial(_launch, dtype))(q, cache, page_table.repeat(parts, 0), bounds.ends.max(1), bounds)
    out = out.reshape(-1, kv_heads, size, group, HEAD_DIM).swapaxes(1, 2)
    return out.reshape(rows, -1, heads, HEAD_DIM)[:, :width]


def _launch(
    dtype: DTypeLike,
    q: Float[Array, "rows heads dim"],
    cache: KVPages,
    page_table: Int32[Array, "rows pages"],
    ends: Int32[Array, " rows"],
    bounds: Bounds | None,
    *,
    interpret: Interpret,
) -> Float[Array, "rows heads dim"]:
    groups = in_groups(q, cache.keys.shape[1])
    rows, kv_heads, group, _ = groups.shape
    # As many blocks as are resident at once, unless even a full table would leave some idle.
    resident = dispatch.multiprocessors() * TILES.decode_blocks(cache.dtype.itemsize)
    blocks = min(resident, pl.cdiv(page_table.size * kv_heads, TILES.decode_pages))
    skipped, pages = (None, -(-ends // PAGE_SIZE)) if bounds is None else bounds.pages()
    schedule = StreamK.build(jnp.repeat(pages, kv_heads), blocks, TILES.decode_pages)
    slots = (blocks + rows * kv_heads, group)

    out = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*slots, HEAD_DIM), slots)]
    scratch = Scratch.build(group, q.dtype, cache, TILES.decode_stages)
    attend = kernel(_attention_splits, interpret, {"block": blocks}, out, scratch)
    partial, log_totals = attend(groups, cache._replace(index_keys=None), page_table, ends, bounds, skipped, schedule)
    members = q.shape[1] // kv_heads
    return merge_splits(partial, log_totals, *schedule.slots(), members, dtype, interpret).reshape(q.shape)


def _attention_splits(
    q: Float[Ref, "rows kv_heads group dim"],
    cache: KVPages,
    page_table: Int32[Ref, "rows pages"],
    ends: Int32[Ref, " rows"],
    bounds: Bounds | None,
    skipped: Int32[Ref, " rows"] | None,
    schedule: StreamK,
    partial: Float32[Ref, "slots group dim"],
    log_totals: Float32[Ref, "slots group"],
    scratch: Scratch,
) -> None:
    block, kv_heads = lax.axis_index("block"), q.shape[1]

    def attend(pair: Scalar, first: Scalar, count: Scalar) -> None:
        row, head = lax.div(pair, kv_heads), lax.rem(pair, kv_heads)
        end, first = ends[row], first if skipped is None else first + skipped[row]

        def within_page(place: Scalar) -> Bounds:
            load = functools.partial(plgpu.load, layout=WGMMA.reduce(0), optimized=False)
            return jax.tree.map(lambda each: load(each.at[row]) - (first + place) * PAGE_SIZE, bounds)

        def locate(place: Scalar) -> tuple[Scalar, Scalar]:
            return page_table[row, first + place], end - (first + place) * PAGE_SIZE

        out, log_total = attend_pages(q.at[row, head], cache, head, count, locate, scratch, bounds and within_page)
        store_transposed(partial.at[block + pair], out)
        store_small(log_totals.at[block + pair], log_total)

    schedule.walk(block, attend)
