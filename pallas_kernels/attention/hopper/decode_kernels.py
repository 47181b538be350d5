"""Decoding, split along the context.

The live pages of every pair of a row and a KV head are laid end to end, and each block of `attention_splits` owns an
equal stretch of them. For each pair that its stretch meets it runs `attend_pages`, whose file gives the tiling, and
writes a partial result to the slot `block + pair`. Along the line one of the two grows at each change and neither
falls, so no slot is written twice. `merge_splits` then joins each pair's slots.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention.hopper.merge_kernel import merge_splits
from pallas_kernels.attention.hopper.page_loop import Scalar, Scratch, attend_pages, in_groups, store_transposed
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages
from pallas_kernels.attention.tiles import HEAD_DIM, TILES
from pallas_kernels.dispatch import launcher
from pallas_kernels.mosaic import Ref, store_small


class Line(NamedTuple):
    """All live pages in one line. It depends only on the lengths, so XLA computes it once for all layers."""

    edges: Int32[Array, " pairs+1"]
    """Where each pair's pages begin."""
    stretch: Int32[Array, " 1"]
    """The pages that a block owns."""
    first_pair: Int32[Array, " blocks"]
    stop_pair: Int32[Array, " blocks"]


@launcher
def paged_decode(
    q: Float[Array, "rows heads dim"],
    cache: KVPages,
    page_table: Int32[Array, "rows pages"],
    ends: Int32[Array, " rows"],
    *,
    interpret: plgpu.InterpretGPUParams | None,
) -> Float32[Array, "rows heads dim"]:
    groups = in_groups(q, cache.keys.shape[1])
    rows, kv_heads, group, _ = groups.shape
    # As many blocks as are resident at once, unless even a full table would leave some idle.
    resident = TILES.multiprocessors * TILES.decode_blocks(cache.dtype.itemsize)
    blocks = min(resident, pl.cdiv(page_table.size * kv_heads, TILES.decode_pages))
    line, slots = _line_up(ends, kv_heads, blocks), (blocks + rows * kv_heads, group)

    partial, log_totals = plgpu.kernel(
        _attention_splits,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*slots, HEAD_DIM), slots)],
        scratch_types=[Scratch.build(group, q.dtype, cache, TILES.decode_stages)],
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )(groups, cache._replace(index_keys=None), page_table, ends, line)
    return merge_splits(partial, log_totals, *_slots(line), q.shape[1] // kv_heads, interpret).reshape(q.shape)


def _line_up(ends: Int32[Array, " rows"], kv_heads: int, blocks: int) -> Line:
    edges = jnp.cumulative_sum(jnp.repeat(-(-ends // PAGE_SIZE), kv_heads), include_initial=True)
    stretch = jnp.maximum(-(-edges[-1:] // blocks), TILES.decode_pages)
    starts = jnp.arange(blocks, dtype=jnp.int32)[:, None] * stretch
    first_pair = jnp.sum(edges[1:] <= starts, axis=1, dtype=jnp.int32)
    stop_pair = jnp.sum(edges[:-1] < jnp.minimum(starts + stretch, edges[-1]), axis=1, dtype=jnp.int32)
    return Line(edges, stretch, first_pair, stop_pair)


def _slots(line: Line) -> tuple[Int32[Array, " pairs"], Int32[Array, " pairs"]]:
    """Each pair's first slot, and how many it has."""
    starts, stops = line.edges[:-1], line.edges[1:]
    first_block, last_block = starts // line.stretch, (stops - 1) // line.stretch
    pairs = jnp.arange(len(starts), dtype=jnp.int32)
    return first_block + pairs, jnp.where(stops > starts, last_block - first_block + 1, 0)


def _attention_splits(
    q: Float[Ref, "rows kv_heads group dim"],
    cache: KVPages,
    page_table: Int32[Ref, "rows pages"],
    ends: Int32[Ref, " rows"],
    line: Line,
    partial: Float32[Ref, "slots group dim"],
    log_totals: Float32[Ref, "slots group"],
    scratch: Scratch,
) -> None:
    block, stretch, kv_heads = lax.axis_index("block"), line.stretch[0], q.shape[1]

    @pl.loop(line.first_pair[block], line.stop_pair[block])
    def _(pair: Scalar) -> None:
        row, head, edge = lax.div(pair, kv_heads), lax.rem(pair, kv_heads), line.edges[pair]
        first = jnp.maximum(block * stretch, edge) - edge
        count, end = jnp.minimum((block + 1) * stretch, line.edges[pair + 1]) - edge - first, ends[row]

        def locate(place: Scalar) -> tuple[Scalar, Scalar]:
            return page_table[row, first + place], end - (first + place) * PAGE_SIZE

        @pl.when(count > 0)
        def _() -> None:
            out, log_total = attend_pages(q.at[row, head], cache, head, count, locate, scratch)
            store_transposed(partial.at[block + pair], out)
            store_small(log_totals.at[block + pair], log_total)
