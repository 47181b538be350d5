"""Causal prefill over packed sequences.

One block     128 consecutive tokens of one query head. It takes the sequences that meet them one after another.
              One warpgroup loads pages, and two multiply, 64 tokens each.
Shared        the queries, and the rings of `page_ring.py`
Registers     the float32 output [64, dim] and scores [64, keys], and the previous page's 16-bit weights

The two readers take turns at the tensor cores. In a turn one issues a page's scores and the previous page's weighted
values, and its softmax then runs during the other's turn.

A short chunk has too few such blocks to fill the GPU, however long its context. Then each sequence's pages are split
among several blocks, whose results XLA weighs by their denominators.

Tokens of other sequences and gaps are computed like the rest and not stored; a row of a product depends on no other.
Each block alone writes its tokens of its split, so blocks cannot race.

Why it is safe: readers write no shared memory, and release a tile only after reading the accumulator, which awaits the
product. All three warpgroups count steps from the same tables. Turns strictly alternate, and both readers have as many.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention.hopper.page import Scalar
from pallas_kernels.attention.hopper.page_ring import READERS, Ring, load_pages
from pallas_kernels.attention.hopper.query_tile import ROWS, Turns, attend_tile, causal
from pallas_kernels.attention.packing import Packing
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, Queries
from pallas_kernels.attention.softmax import MASKED
from pallas_kernels.attention.tiles import HEAD_DIM, TILES
from pallas_kernels.common.mosaic import WGMMA, Interpret, Ref, iota, kernel, store_small, zeros
from pallas_kernels.dispatch import launcher

_TOKENS = READERS * ROWS
_NARROWEST = 8  # Columns of a tile. Each row's denominator is repeated across them.


class Tables(NamedTuple):
    packing: Packing
    first_row: Int32[Array, " tiles"]
    """With `stop_row`, a range that holds every sequence with a token in the tile."""
    stop_row: Int32[Array, " tiles"]


class Piece(NamedTuple):
    """The tokens `start` to `stop`, exclusive, that one sequence has in a tile, and one split of their keys."""

    row: Scalar
    start: Scalar
    stop: Scalar
    first_page: Scalar
    keys: Scalar
    """The number of positions in the split, which starts with that page."""
    shift: Scalar
    """What turns a token's index into its position within the split."""


@launcher
def paged_prefill(
    q: Queries, cache: KVPages, packing: Packing, *, interpret: Interpret
) -> Float32[Array, "tokens heads dim"]:
    (tokens, heads, _), (starts, lengths, _) = q.shape, packing.spans
    padded = jnp.pad(q.reshape(tokens, -1), ((0, -tokens % _TOKENS), (0, 0)))
    edges, rows = jnp.arange(0, len(padded), _TOKENS)[:, None], jnp.arange(len(starts), dtype=jnp.int32)
    meets = jnp.maximum(starts, edges) < jnp.minimum(starts + lengths, edges + _TOKENS)
    first_row, stop_row = jnp.where(meets, rows, len(rows)).min(1), jnp.where(meets, rows + 1, 0).max(1)

    ring = Ring.build(q.dtype, cache, TILES.prefill_ring(cache.dtype.itemsize))
    q_tiles, barrier_each = plgpu.SMEM((READERS, ROWS, HEAD_DIM), q.dtype), plgpu.Barrier(num_barriers=READERS)
    splits = TILES.prefill_splits(len(edges) * heads, packing.page_table.shape[1])
    grid, scratch = {"split": splits, "block": len(edges) * heads}, (q_tiles, barrier_each, barrier_each, ring, ring)
    widths = (HEAD_DIM, _NARROWEST)[: 1 + (splits > 1)]
    shapes = [[jax.ShapeDtypeStruct((splits, len(padded), heads * width), jnp.float32) for width in widths]]
    threads = {"num_threads": READERS + 1, "thread_name": "warpgroup"}
    attend = kernel(_attention_prefill, interpret, grid, shapes, *scratch, **threads)
    (results,) = attend(padded, cache._replace(index_keys=None), Tables(packing, first_row, stop_row))
    out, *log_totals = (each[:, :tokens].reshape(splits, tokens, heads, -1) for each in results)
    if not log_totals:
        return out[0]
    weights = jnp.exp2(log_totals[0] - log_totals[0].max(0))[..., :1]
    return (weights * out).sum(0) / weights.sum(0)


def _attention_prefill(
    q: Float[Ref, "tokens heads*dim"],
    cache: KVPages,
    tables: Tables,
    results: list[Float32[Ref, "splits tokens heads*width"]],
    q_tiles: Float[Ref, "readers rows dim"],
    q_loaded: Ref,
    turn_barriers: Ref,
    *rings: Ring,
) -> None:
    block, warpgroup, heads = lax.axis_index("block"), lax.axis_index("warpgroup"), q.shape[1] // HEAD_DIM
    each_piece = functools.partial(_each_piece, tables, results[0].shape[0])
    # Late tokens see the most pages, so they go first. Heads that share pages run together, and meet them in L2.
    tile, head = q.shape[0] // _TOKENS - 1 - lax.div(block, heads), lax.rem(block, heads)
    # The three warpgroups start with 168 registers a thread, and may trade them. Dequantizing takes the loader more.
    reader_registers, loader_registers = (224, 56) if cache.key_scales is None else (216, 72)

    @pl.when(warpgroup == READERS)
    def _() -> None:
        plgpu.set_max_registers(loader_registers, action="decrease")
        kv_head = lax.div(head, heads // cache.keys.shape[1])

        def load(piece: Piece, step: Scalar) -> None:
            table: Ref = tables.packing.page_table
            load_pages(cache, kv_head, lambda at: table[piece.row, piece.first_page + at], piece.keys, step, *rings)

        each_piece(tile, load)
        for ring in rings:
            ring.close()

    @pl.when(warpgroup < READERS)
    def _() -> None:
        plgpu.set_max_registers(reader_registers, action="increase")
        first_token = tile * _TOKENS + warpgroup * ROWS
        tokens = pl.ds(first_token, ROWS)
        own = [
            (each.at[lax.axis_index("split"), tokens, pl.ds(head * width, width)], nothing)
            for each, width, nothing in zip(results, (HEAD_DIM, _NARROWEST), (0, MASKED), strict=False)
        ]
        queries, turns = q_tiles.at[warpgroup], Turns(turn_barriers, warpgroup)
        plgpu.copy_gmem_to_smem(q.at[tokens, pl.ds(head * HEAD_DIM, HEAD_DIM)], queries, q_loaded.at[warpgroup])
        for ring in rings:
            ring.open()
        pl.when(warpgroup == 1)(turns.give)
        plgpu.barrier_wait(q_loaded.at[warpgroup])

        def attend(piece: Piece, step: Scalar) -> None:
            count = pl.cdiv(piece.keys, PAGE_SIZE)
            mask = functools.partial(causal, first_token + piece.shift)
            out, log_total = attend_tile(queries, mask, count, step, turns, *rings)
            news = out, lax.broadcast_in_dim(log_total, (ROWS, _NARROWEST), (0,))
            for (place, nothing), new in zip(own, news, strict=False):
                _store(place, new, nothing, piece.start - first_token, piece.stop - first_token, step == 0)

        @pl.when(each_piece(tile, attend) == 0)
        def _() -> None:
            for place, nothing in own:
                store_small(place, zeros(place.shape) + nothing)

        pl.when(warpgroup == 0)(turns.take)  # The last turn given, so that no phase is left unobserved.


def _each_piece(tables: Tables, splits: int, tile: Scalar, function: Callable[[Piece, Scalar], None]) -> Scalar:
    """Call `function(piece, steps before it)` for this block's pieces, and count the steps, which are pages."""

    def visit(row: Scalar, step: Scalar) -> Scalar:
        start = tables.packing.starts[row]
        stop = jnp.minimum(start + tables.packing.lengths[row], (tile + 1) * _TOKENS)
        shift, first_page = tables.packing.context[row] - start, jnp.int32(0)
        keys = stop + shift
        if splits > 1:
            share = jnp.maximum(lax.div(keys + splits * PAGE_SIZE - 1, splits * PAGE_SIZE), TILES.prefill_pages)
            first_page = lax.axis_index("split") * share
            keys, shift = jnp.minimum(keys - first_page * PAGE_SIZE, share * PAGE_SIZE), shift - first_page * PAGE_SIZE
        piece = Piece(row, jnp.maximum(start, tile * _TOKENS), stop, first_page, keys, shift)
        busy = (piece.start < stop) & (keys > 0)
        pl.when(busy)(functools.partial(function, piece, step))
        return step + jnp.where(busy, pl.cdiv(keys, PAGE_SIZE), 0)

    return lax.fori_loop(tables.first_row[tile], tables.stop_row[tile], visit, jnp.int32(0))


def _store(
    out: Float32[Ref, "rows width"],
    new: Float32[Array, "rows width"],
    nothing: float,
    start: Scalar,
    stop: Scalar,
    first: Array,
) -> None:
    """Write the rows from `start` to `stop`. A tile's first piece gives the others `nothing`; later ones keep them."""
    row = iota(new.shape, 0)
    others = lax.cond(first, lambda: zeros(new.shape) + nothing, lambda: plgpu.load(out, layout=WGMMA, optimized=False))
    store_small(out, jnp.where((row >= start) & (row < stop), new, others))
