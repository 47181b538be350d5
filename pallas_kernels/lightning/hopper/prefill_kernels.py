"""The prefill kernels: a state for each full segment, the scan that joins them, then the outputs.

One block     64 of the 128 columns of one head's state, with one warpgroup. In `_lightning_states` it takes one
              segment; in `_lightning_outputs` it takes a lane's share of the segments that have work, one by one.
Shared        two stages of a chunk's q and k [64, 128] and v [64, 64], or four of k and v alone; and in turn the 16-bit
              state, a partial chunk's output and the decayed v. Two blocks fit on an SM.
Registers     the float32 state [128, 64], the chunk's output [64, 64], and one product

Those kernels write only the tokens of sequences, so `_lightning_clear` first zeroes each chunk that has a gap.

A tile that wgmma reads must be copied from an aligned row. So chunks lie on multiples of 64 tokens wherever a segment
starts, and its first and last chunk may be partial.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.common.mosaic import WGMMA, Interpret, Ref, kernel, zeros
from pallas_kernels.dispatch import launcher
from pallas_kernels.lightning.hopper import chunk
from pallas_kernels.lightning.segments import Pool, Segments, Sequences, Slopes, Tokens, join, split
from pallas_kernels.lightning.tiles import TILES

_STATE = (TILES.head_dim, TILES.columns)


@launcher
def prefill(
    q: Tokens, k: Tokens, v: Tokens, slopes: Slopes, pool: Pool, sequences: Sequences, *, interpret: Interpret
) -> tuple[Float32[Array, "T H D"], Pool]:
    """The recurrence over packed sequences."""
    tokens, heads, dim = q.shape
    q, k, v = (jnp.pad(x.reshape(tokens, heads * dim), ((0, -tokens % TILES.chunk), (0, 0))) for x in (q, k, v))
    full, tails = split(sequences, tokens, TILES.segment(tokens, heads))
    launch = functools.partial(_launch, interpret)

    carries = None
    if slots := len(full.starts):
        own = launch(_lightning_states, (slots, heads, dim, dim), slot=slots, head=heads, part=TILES.parts)
        carries = join(full, own(k, v, slopes, full.starts, full.lengths), slopes, pool)

    gapped = _chunks_with_gaps(sequences, len(q) // TILES.chunk).astype(jnp.int32)
    out_ref = jax.new_ref(launch(_lightning_clear, q.shape, chunk=len(gapped))(gapped, q))

    queue, busy = _longest_first(full, tails)
    pool_ref = jax.new_ref(pool)
    lanes = min(TILES.lanes(heads), len(queue.starts))
    # Lanes vary slowest, so the blocks that have work start first, and spread over the SMs.
    run = launch(_lightning_outputs, None, lane=lanes, head=heads, part=TILES.parts)
    run(q, k, v, slopes, queue, busy, carries, pool_ref, out_ref)
    return jax.freeze(out_ref)[:tokens].reshape(tokens, heads, dim), jax.freeze(pool_ref)


def _launch(interpret: Interpret, body: Callable[..., None], shape: tuple[int, ...] | None, **grid: int) -> Any:
    return kernel(body, interpret, grid, jax.ShapeDtypeStruct(shape, jnp.float32) if shape else ())


def _chunks_with_gaps(sequences: Sequences, chunks: int) -> Bool[Array, " chunks"]:
    edges = jnp.arange(chunks + 1)[:, None] * TILES.chunk
    covered_before = jnp.clip(edges - sequences.starts, 0, sequences.lengths).sum(1)
    return jnp.diff(covered_before) < TILES.chunk


def _longest_first(full: Segments, tails: Segments) -> tuple[Segments, Int32[Array, " 1"]]:
    """All segments by falling cost, and how many have anything to do."""
    segments = Segments(*(jnp.concatenate(columns) for columns in zip(full, tails, strict=True)))
    cost = segments.lengths + (segments.final_index >= 0)
    order = jnp.argsort(-cost)
    return Segments(*(column[order] for column in segments)), (cost > 0).sum(keepdims=True, dtype=jnp.int32)


def _lightning_states(
    k: Float[Ref, "T H*D"],
    v: Float[Ref, "T H*D"],
    slopes: Float32[Ref, " H"],
    starts: Int32[Ref, " N"],
    lengths: Int32[Ref, " N"],
    own: Float32[Ref, "N H D D"],
) -> None:
    slot, head = lax.axis_index("slot"), lax.axis_index("head")
    start, length, slope = starts[slot], lengths[slot], slopes[head]

    def step(index: Array, rows: chunk.Rows, k_tile: Ref, v_tile: Ref, state: Array) -> Float32[Array, "D E"]:
        return chunk.advance(k_tile, v_tile, state, slope, rows)

    @pl.when(length > 0)
    def _() -> None:
        state = _over_chunks(step, start, length, zeros(_STATE), k, v, stages=TILES.state_stages)
        own[slot, head, :, _columns()] = state


def _lightning_clear(gapped: Int32[Ref, " chunks"], q: Float[Ref, "T H*D"], out: Float32[Ref, "T H*D"]) -> None:
    del q  # It only tells layers apart. XLA would otherwise merge their calls, then copy the whole output for each.
    index = lax.axis_index("chunk")

    @pl.when(gapped[index] != 0)
    def _() -> None:
        @pl.loop(0, out.shape[1] // TILES.head_dim)
        def _(head: Int32[Array, ""]) -> None:
            tile = out.at[pl.ds(index * TILES.chunk, TILES.chunk), pl.ds(head * TILES.head_dim, TILES.head_dim)]
            tile[...] = zeros(tile.shape)


def _lightning_outputs(
    q: Float[Ref, "T H*D"],
    k: Float[Ref, "T H*D"],
    v: Float[Ref, "T H*D"],
    slopes: Float32[Ref, " H"],
    queue: Segments,
    busy: Int32[Ref, " 1"],
    carries: Float32[Ref, "2*N H D D"] | None,
    pool: Float32[Ref, "R H D D"],
    out: Float32[Ref, "T H*D"],
) -> None:
    lane, lanes, head = lax.axis_index("lane"), lax.axis_size("lane"), lax.axis_index("head")
    slope, count, columns = slopes[head], busy[0], _columns()
    out_columns = pl.ds(head * TILES.head_dim + columns.start, TILES.columns)

    def read(states: Ref, index: Int32[Array, ""], otherwise: Callable[[], Array]) -> Float32[Array, "D E"]:
        def load() -> Float32[Array, "D E"]:
            return plgpu.load(states.at[index, head, :, columns], layout=WGMMA, optimized=False)

        return lax.cond(index >= 0, load, otherwise)

    def run(segment: Segments) -> None:
        def step(index: Array, rows: chunk.Rows, q_tile: Ref, k_tile: Ref, v_tile: Ref, state: Array) -> Array:
            values = chunk.outputs(q_tile, k_tile, v_tile, state, slope, rows)
            chunk.store(out.at[pl.ds(index * TILES.chunk, TILES.chunk), out_columns], values, rows)
            return chunk.advance(k_tile, v_tile, state, slope, rows)

        def from_pool() -> Float32[Array, "D E"]:
            return read(pool, segment.initial_index, lambda: zeros(_STATE))

        state = from_pool() if carries is None else read(carries, segment.carry_index, from_pool)
        state = _over_chunks(step, segment.starts, segment.lengths, state, q, k, v, stages=TILES.stages)

        @pl.when(segment.final_index >= 0)
        def _() -> None:
            pool[segment.final_index, head, :, columns] = state

    @pl.loop(0, pl.cdiv(count, lanes))
    def _(turn: Int32[Array, ""]) -> None:
        # Dealing the queue out back and forth keeps the lanes' totals close.
        position = turn * lanes + jnp.where((turn & 1) == 0, lane, lanes - 1 - lane)
        pl.when(position < count)(lambda: run(Segments(*(column[position] for column in queue))))


def _columns() -> pl.Slice:
    return pl.ds(lax.axis_index("part") * TILES.columns, TILES.columns)


def _over_chunks(
    step: Callable[..., Float32[Array, "D E"]],
    start: Int32[Array, ""],
    length: Int32[Array, ""],
    state: Float32[Array, "D E"],
    *inputs: Ref,
    stages: int,
) -> Float32[Array, "D E"]:
    """Fold `step(chunk index, rows, *tiles, state)` over a segment, loading ahead. The inputs end with k and v."""
    head, part = lax.axis_index("head"), lax.axis_index("part")
    first = lax.div(start, TILES.chunk)
    count = jnp.where(length > 0, pl.cdiv(start + length, TILES.chunk) - first, 0)

    def body(indices: tuple[Array], *operands: Any) -> Float32[Array, "D E"]:
        *tiles, state = operands
        index = first + indices[0]
        offset = start - index * TILES.chunk
        rows = chunk.Rows(jnp.maximum(offset, 0), jnp.minimum(offset + length, TILES.chunk))
        chunk.clear_other_rows(rows, *tiles[-2:])  # A row of q reaches only its own output.
        return step(index, rows, *tiles, state)

    whole_head = plgpu.BlockSpec((TILES.chunk, TILES.head_dim), lambda i: (first + i, head))
    own_columns = plgpu.BlockSpec((TILES.chunk, TILES.columns), lambda i: (first + i, head * TILES.parts + part))
    specs = [whole_head] * (len(inputs) - 1) + [own_columns]
    return plgpu.emit_pipeline(body, grid=(count,), in_specs=specs, max_concurrent_steps=stages, init_carry=state)(
        *inputs
    )
