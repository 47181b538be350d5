"""Prefill, page by page: `sparse_visits` loads a page once for a whole run of visits, and gathers their queries.

One block     a stretch of the sorted visits, one run at a time, as many at once as fill 64 rows
Shared        a page of keys and one of values in 16 bits; those rows' queries, outputs and denominators. Two blocks fit
              on an SM, to hide each other's waits. The next queries load during the softmax and the second product.
Registers     the scores [64, 128], then the output [64, 128], both float32

Why it is safe: both products are awaited at once, and Mosaic synchronises the warpgroup before each copy and each
store, so no operand is overwritten in use. `commit_smem` follows the writes to a page and those to the outputs, which
wait until the last copies have read them. Every load is awaited once. Each visit has its own slot.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import dispatch
from pallas_kernels.attention.hopper.page import PAGE, TO_EXPONENT, clear_tail
from pallas_kernels.attention.hopper.page_loop import Scalar, in_groups
from pallas_kernels.attention.packing import Packing
from pallas_kernels.attention.pages import PAGE_SIZE, Blocks, KVPages, Queries
from pallas_kernels.attention.tiles import HEAD_DIM
from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import WGMMA, Interpret, Ref, iota, kernel, product, store_small
from pallas_kernels.dispatch import launcher
from pallas_kernels.sparse.hopper.visits import WINDOW, merge_visits, sort_visits
from pallas_kernels.sparse.tiles import BAND, TILES

# Scores are masked a strip at a time, since the numbers of all 128 columns would hold 32 registers for good.
_STRIP = 32


class Scratch(NamedTuple):
    keys: Any
    values: Any
    q: Any
    out: Any
    log_totals: Any
    page_loaded: Any
    q_loaded: Any


@launcher
def attend_by_page(
    q: Queries, cache: KVPages, blocks: Blocks, packing: Packing, *, interpret: Interpret
) -> Float32[Array, "tokens heads dim"]:
    kv_heads, visits = blocks.shape[1], sort_visits(blocks, packing)
    groups, (chunks, size, _, _), count = in_groups(q, kv_heads), visits.seen.shape, visits.slots.shape[1]
    group = groups.shape[2]
    even_share = pl.next_power_of_2(count // (2 * dispatch.multiprocessors()) + 1)
    owned = min(TILES.prefill_visits, max(BAND // group, even_share))

    page, band = plgpu.SMEM(PAGE, q.dtype), plgpu.SMEM((BAND, HEAD_DIM), q.dtype)
    barriers = plgpu.Barrier(num_arrivals=2), plgpu.Barrier(num_arrivals=BAND // group)
    scratch = Scratch(page, page, band, band, plgpu.SMEM((BAND,), jnp.float32), *barriers)
    out = [jax.ShapeDtypeStruct((count, group, HEAD_DIM), q.dtype), jax.ShapeDtypeStruct((count, group), jnp.float32)]
    body = functools.partial(_visits, size, owned)
    visit = kernel(body, interpret, {"block": count // owned}, out, scratch, kernel_name="sparse_visits")

    def attend(chunk: Scalar) -> Float32[Array, "size kv_heads members dim"]:
        tables = packing, visits.targets, visits.slots, chunk[None]
        partial, log_totals = visit(groups.reshape(-1, group, HEAD_DIM), cache, *tables)
        members = q.shape[1] // kv_heads
        return merge_visits(partial[:, :members], log_totals[:, :members], visits.seen[chunk])

    return lax.map(attend, jnp.arange(chunks, dtype=jnp.int32)).reshape(-1, *q.shape[1:])[: len(q)]


def _visits(
    size: int,
    owned: int,
    q: Float[Ref, "pairs group dim"],
    cache: KVPages,
    packing: Packing,
    targets: Int32[Ref, "chunks visits"],
    all_slots: Int32[Ref, "chunks visits"],
    current: Int32[Ref, " 1"],
    partial: Float[Ref, "visits group dim"],
    log_totals: Float32[Ref, "visits group"],
    scratch: Scratch,
) -> None:
    page_table, starts, lengths, context = packing
    (pages, kv_heads, _, _), width, group = cache.keys.shape, page_table.shape[1], q.shape[1]
    chosen, chunk, first = partial.shape[0] // (size * kv_heads), current[0], lax.axis_index("block") * owned
    window_start = lax.div(first, WINDOW) * WINDOW
    window = targets[chunk, pl.ds(window_start, WINDOW)]
    at_once = BAND // group

    def slots_from(start: Scalar, stop: Scalar) -> list[Scalar]:
        # A run's last visit also fills the rows that are left over.
        return [all_slots[chunk, jnp.minimum(start + i, stop - 1)] for i in range(at_once)]

    def gather(slots: list[Scalar]) -> None:
        for i, slot in enumerate(slots):
            pair = chunk * size * kv_heads + lax.div(slot, chosen)
            plgpu.copy_gmem_to_smem(q.at[pair], scratch.q.at[pl.ds(i * group, group)], scratch.q_loaded)

    def scatter(start: Scalar, i: Scalar) -> None:
        slot, rows = all_slots[chunk, start + i], pl.ds(i * group, group)
        plgpu.copy_smem_to_gmem(scratch.out.at[rows], partial.at[slot])
        store_small(
            log_totals.at[slot], plgpu.load(scratch.log_totals.at[rows], layout=WGMMA.reduce(0), optimized=False)
        )

    def attend_run(run_start: Scalar, stop: Scalar, row: Scalar, head: Scalar, block: Scalar) -> None:
        gather(slots_from(run_start, stop))
        before = context[row] - block * PAGE_SIZE
        # How many of the page's keys the chunk's first token would see, were it in this row.
        first_sees = before + chunk * size - starts[row] + 1
        _load_page(cache, (jnp.clip(page_table[row, block], 0, pages - 1), head), before + lengths[row], scratch)

        @pl.loop(0, pl.cdiv(stop - run_start, at_once))
        def _(step: Scalar) -> None:
            start = run_start + step * at_once
            visible = [first_sees + lax.div(slot, kv_heads * chosen) for slot in slots_from(start, stop)]
            upcoming = slots_from(start + at_once, stop)
            plgpu.barrier_wait(scratch.q_loaded)
            scores = product(scratch.q, scratch.keys.transpose((1, 0)))
            pl.when(start + at_once < stop)(lambda: gather(upcoming))
            results = _attend(scores, visible, scratch.values)

            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            scratch.out[...], scratch.log_totals[...] = results
            plgpu.commit_smem()
            pl.loop(0, jnp.minimum(at_once, stop - start))(functools.partial(scatter, start))

    def next_run(start: Scalar) -> Scalar:
        target = targets[chunk, start]
        stop = jnp.minimum(window_start + (window <= target).astype(jnp.int32).sum(), first + owned)
        pair, block = lax.div(target, width + 1), lax.rem(target, width + 1)
        row, head = lax.div(pair, kv_heads) - chunk, lax.rem(pair, kv_heads)
        pl.when(block < width)(lambda: attend_run(start, stop, row, head, block))
        return stop

    lax.while_loop(lambda start: start < first + owned, next_run, first)
    plgpu.wait_smem_to_gmem(0)


def _load_page(cache: Ref, index: tuple[Scalar, Scalar], written: Scalar, scratch: Scratch) -> None:
    tiles = scratch.keys, scratch.values
    if cache.key_scales is None:
        for stored, tile in zip(cache[:2], tiles, strict=True):
            plgpu.copy_gmem_to_smem(stored.at[index], tile, scratch.page_loaded)
        plgpu.barrier_wait(scratch.page_loaded)
    else:
        pl.loop(0, PAGE_SIZE // BAND)(functools.partial(_dequantize_band, cache, index, tiles))
    clear_tail(scratch.values, written)
    plgpu.commit_smem()


def _dequantize_band(cache: Ref, index: tuple[Scalar, Scalar], tiles: tuple[Ref, Ref], band: Scalar) -> None:
    """FP8 comes through registers, since room to land it in shared memory would cost the SM its second block."""
    rows, layout = pl.ds(band * BAND, BAND), plgpu.Layout.WGMMA_UPCAST_4X  # A thread loads eight neighbours.
    narrow = [plgpu.load(x.at[*index, rows], layout=layout, optimized=False) for x in cache[:2]]
    scales = [plgpu.load(x.at[*index, rows], layout=layout.reduce(1), optimized=False) for x in cache[2:4]]
    for tile, x, factors in zip(tiles, narrow, scales, strict=True):
        tile[rows] = (x.astype(jnp.float32) * lax.broadcast_in_dim(factors, x.shape, (0,))).astype(tile.dtype)


def _attend(
    scores: Float32[Array, "64 keys"], visible: list[Scalar], values: Float[Ref, "keys dim"]
) -> tuple[Float[Array, "64 dim"], Float32[Array, " 64"]]:
    """Outputs and base-2 logarithms of denominators. Visit i sees the first `visible[i]` keys, at least one."""

    def across(each_row: Array, width: int = PAGE_SIZE) -> Array:
        return lax.broadcast_in_dim(each_row, (BAND, width), (0,))

    def masked(first: int) -> Array:
        seen = iota((BAND, _STRIP), 1) < across(limit - first, _STRIP)
        return jnp.where(seen, scores[:, first : first + _STRIP], -jnp.inf)

    rows = plgpu.broadcasted_iota(jnp.int32, (BAND,), 0, layout=WGMMA.reduce(1))
    limit = jnp.broadcast_to(visible[0], (BAND,))
    for i in range(1, len(visible)):
        limit = jnp.where(rows >= i * BAND // len(visible), visible[i], limit)
    exponents = jnp.concatenate([masked(first) for first in range(0, PAGE_SIZE, _STRIP)], axis=1) * TO_EXPONENT
    peak = exponents.max(1)
    weights = jnp.exp2(exponents - across(peak))
    total = weights.sum(1)
    out = mosaic.product_from_registers(weights.astype(values.dtype), values) * across(1 / total)
    return out.astype(values.dtype), peak + jnp.log2(total)
