"""Causal prefill over packed sequences.

One block     128 consecutive tokens of one query head. It takes the sequences that meet them one after another.
              One warpgroup loads pages, and two multiply, 64 tokens each.
Shared        the queries, and the rings of `page_ring.py`
Registers     the float32 output [64, dim] and scores [64, keys], and the previous page's 16-bit weights

The two readers take turns at the tensor cores. In a turn one issues a page's scores and the previous page's weighted
values, and its softmax then runs during the other's turn.

Tokens of other sequences and gaps are computed like the rest and not stored; a row of a product depends on no other.
Each block alone writes its tokens, so blocks cannot race.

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
from pallas_kernels.attention.hopper.query_tile import ROWS, Turns, attend_tile
from pallas_kernels.attention.packing import Packing
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, Queries
from pallas_kernels.attention.tiles import HEAD_DIM, TILES
from pallas_kernels.common.mosaic import WGMMA, Interpret, Ref, iota, kernel, zeros
from pallas_kernels.dispatch import launcher

_TOKENS = READERS * ROWS


class Tables(NamedTuple):
    packing: Packing
    first_row: Int32[Array, " tiles"]
    """With `stop_row`, a range that holds every sequence with a token in the tile."""
    stop_row: Int32[Array, " tiles"]


class Piece(NamedTuple):
    """The tokens `start` to `stop`, exclusive, that one sequence has in a tile."""

    row: Scalar
    start: Scalar
    stop: Scalar
    shift: Scalar
    """What turns a token's index into its position."""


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
    grid, scratch = {"block": len(edges) * heads}, (q_tiles, barrier_each, barrier_each, ring, ring)
    shape, threads = jax.ShapeDtypeStruct(padded.shape, jnp.float32), READERS + 1
    attend = kernel(_attention_prefill, interpret, grid, shape, *scratch, num_threads=threads, thread_name="warpgroup")
    out = attend(padded, cache._replace(index_keys=None), Tables(packing, first_row, stop_row))
    return out[:tokens].reshape(q.shape)


def _attention_prefill(
    q: Float[Ref, "tokens heads*dim"],
    cache: KVPages,
    tables: Tables,
    out: Float32[Ref, "tokens heads*dim"],
    q_tiles: Float[Ref, "readers rows dim"],
    q_loaded: Ref,
    turn_barriers: Ref,
    *rings: Ring,
) -> None:
    block, warpgroup, heads = lax.axis_index("block"), lax.axis_index("warpgroup"), q.shape[1] // HEAD_DIM
    # Late tokens see the most pages, so they go first. Heads that share pages run together, and meet them in L2.
    tile, head = q.shape[0] // _TOKENS - 1 - lax.div(block, heads), lax.rem(block, heads)
    # The three warpgroups start with 168 registers a thread, and may trade them. Dequantizing takes the loader more.
    reader_registers, loader_registers = (224, 56) if cache.key_scales is None else (216, 72)

    @pl.when(warpgroup == READERS)
    def _() -> None:
        plgpu.set_max_registers(loader_registers, action="decrease")
        kv_head = lax.div(head, heads // cache.keys.shape[1])

        def load(piece: Piece, step: Scalar) -> None:
            end = piece.stop + piece.shift
            load_pages(cache, kv_head, lambda place: tables.packing.page_table[piece.row, place], end, step, *rings)

        _each_piece(tables, tile, load)
        for ring in rings:
            ring.close()

    @pl.when(warpgroup < READERS)
    def _() -> None:
        plgpu.set_max_registers(reader_registers, action="increase")
        first_token = tile * _TOKENS + warpgroup * ROWS
        own = pl.ds(first_token, ROWS), pl.ds(head * HEAD_DIM, HEAD_DIM)
        queries, turns = q_tiles.at[warpgroup], Turns(turn_barriers, warpgroup)
        plgpu.copy_gmem_to_smem(q.at[own], queries, q_loaded.at[warpgroup])
        for ring in rings:
            ring.open()
        pl.when(warpgroup == 1)(turns.give)
        plgpu.barrier_wait(q_loaded.at[warpgroup])

        def attend(piece: Piece, step: Scalar) -> None:
            count = pl.cdiv(piece.stop + piece.shift, PAGE_SIZE)
            new = attend_tile(queries, first_token + piece.shift, count, step, turns, *rings)
            _store(out.at[own], new, piece.start - first_token, piece.stop - first_token, step == 0)

        @pl.when(_each_piece(tables, tile, attend) == 0)
        def _() -> None:
            out[own] = zeros((ROWS, HEAD_DIM))

        pl.when(warpgroup == 0)(turns.take)  # The last turn given, so that no phase is left unobserved.


def _each_piece(tables: Tables, tile: Scalar, function: Callable[[Piece, Scalar], None]) -> Scalar:
    """Call `function(piece, steps before it)` for the tile's pieces, and count the steps, which are pages."""

    def visit(row: Scalar, step: Scalar) -> Scalar:
        start = tables.packing.starts[row]
        stop = jnp.minimum(start + tables.packing.lengths[row], (tile + 1) * _TOKENS)
        piece = Piece(row, jnp.maximum(start, tile * _TOKENS), stop, tables.packing.context[row] - start)
        pl.when(piece.start < stop)(functools.partial(function, piece, step))
        return step + jnp.where(piece.start < stop, pl.cdiv(stop + piece.shift, PAGE_SIZE), 0)

    return lax.fori_loop(tables.first_row[tile], tables.stop_row[tile], visit, jnp.int32(0))


def _store(
    out: Float32[Ref, "rows dim"], new: Float32[Array, "rows dim"], start: Scalar, stop: Scalar, first: Array
) -> None:
    """Write the rows from `start` to `stop`. A tile's first piece zeroes the others, and later pieces keep them."""
    row = iota(new.shape, 0)
    others = lax.cond(first, lambda: zeros(new.shape), lambda: plgpu.load(out, layout=WGMMA, optimized=False))
    out[...] = jnp.where((row >= start) & (row < stop), new, others)
