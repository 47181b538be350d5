"""Attention with no mask but a length, as a vision tower has it.

A block is 128 queries of one head. It works as one of `prefill_kernel.py` does, and is safe for the same reasons: one
warpgroup loads 128 keys at a time, and two multiply in turns. The tiles are as wide as the head, which need not be 128.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention.hopper.page import Scalar
from pallas_kernels.attention.hopper.page_ring import READERS, Ring
from pallas_kernels.attention.hopper.query_tile import ROWS, Turns, attend_tile
from pallas_kernels.attention.pages import PAGE_SIZE
from pallas_kernels.attention.tiles import TILES
from pallas_kernels.common.mosaic import Interpret, Ref, iota, kernel, store_small
from pallas_kernels.dispatch import launcher

Heads = Float[Array, "heads tokens dim"]


@launcher
def encoder_attention(
    q: Heads, k: Heads, v: Heads, length: Int32[Array, ""], *, interpret: Interpret
) -> Float32[Array, "heads tokens dim"]:
    """Rows from `length` on may be left unwritten."""
    if spare := -(own := q.shape[2]) % 16:  # A wgmma is 16 deep. The scores are then scaled for the padded width.
        q = (q.astype(jnp.float32) * (1 + spare / own) ** 0.5).astype(q.dtype)
        q, k, v = (jnp.pad(x, [(0, 0), (0, 0), (0, spare)]) for x in (q, k, v))
    (heads, tokens, dim), stages = q.shape, TILES.prefill_stages
    v = jnp.where(jnp.arange(tokens)[:, None] < length, v, 0)  # A weight of zero would not stop a NaN.
    ring = Ring.direct(plgpu.SMEM((stages, PAGE_SIZE, dim), q.dtype))
    q_tiles, barrier_each = plgpu.SMEM((READERS, ROWS, dim), q.dtype), plgpu.Barrier(num_barriers=READERS)
    scratch, threads = (q_tiles, barrier_each, barrier_each, ring, ring), {"num_threads": READERS + 1}
    grid, out = {"block": heads * tokens // PAGE_SIZE}, jax.ShapeDtypeStruct(q.shape, jnp.float32)
    attend = kernel(_attention_encoder, interpret, grid, out, *scratch, **threads, thread_name="warpgroup")
    return attend(q, k, v, length[None])[..., :own]


def _attention_encoder(
    q: Ref, k: Ref, v: Ref, lengths: Ref, out: Ref, q_tiles: Ref, q_loaded: Ref, turn_barriers: Ref, *rings: Ring
) -> None:
    block, warpgroup, tiles = lax.axis_index("block"), lax.axis_index("warpgroup"), q.shape[1] // PAGE_SIZE
    # Blocks that run together share a head, and meet its keys in L2.
    head, first, length = lax.div(block, tiles), lax.rem(block, tiles) * PAGE_SIZE, lengths[0]
    count = pl.cdiv(length, PAGE_SIZE)

    @pl.when((warpgroup == READERS) & (first < length))
    def _() -> None:
        plgpu.set_max_registers(40, action="decrease")

        @pl.loop(0, count)
        def _(step: Scalar) -> None:
            for source, ring in zip((k, v), rings, strict=True):
                stage, rows = ring.stage(step), pl.ds(step * PAGE_SIZE, PAGE_SIZE)
                plgpu.barrier_wait(ring.free.at[stage])
                plgpu.copy_gmem_to_smem(source.at[head, rows], ring.tiles.at[stage], ring.ready.at[stage])

        for ring in rings:
            ring.close()

    def hide_padding(place: Scalar | int, scores: Float32[Array, "rows keys"]) -> Float32[Array, "rows keys"]:
        live = length - place * PAGE_SIZE
        return lax.cond(
            live < PAGE_SIZE, lambda: jnp.where(iota(scores.shape, 1) < live, scores, -jnp.inf), lambda: scores
        )

    @pl.when((warpgroup < READERS) & (first < length))
    def _() -> None:
        plgpu.set_max_registers(232, action="increase")
        rows = pl.ds(first + warpgroup * ROWS, ROWS)
        queries, turns = q_tiles.at[warpgroup], Turns(turn_barriers, warpgroup)
        plgpu.copy_gmem_to_smem(q.at[head, rows], queries, q_loaded.at[warpgroup])
        for ring in rings:
            ring.open()
        pl.when(warpgroup == 1)(turns.give)
        plgpu.barrier_wait(q_loaded.at[warpgroup])
        store_small(out.at[head, rows], attend_tile(queries, hide_padding, count, jnp.int32(0), turns, *rings)[0])
        pl.when(warpgroup == 0)(turns.take)
