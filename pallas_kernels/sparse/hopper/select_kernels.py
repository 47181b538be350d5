"""Choosing blocks: `sparse_scores` finds the best in each part of a context, and `sparse_choice` the best of those.

A tile is the index queries of a run of one sequence's tokens, or in decoding of one token. The pages that the tiles can
see are shared out by `StreamK`, so that neither one long sequence nor a causal triangle leaves SMs idle.

sparse_scores
  One block   an equal stretch of those pages. For each tile that it meets, it writes one slot of candidates.
  Shared      a tile [queries, 128], and a few stages of index keys [128, 128]
  Registers   a page's scores [queries, 128], which leave only as their maximum; each query's best blocks so far
sparse_choice
  One block   64 queries of a tile, a slot of theirs in each list; or in decoding one query, 64 slots in each list
  Shared      only what a reduction across warps needs
  Registers   two lists [64, top_blocks], and the best so far

Why it is safe: no thread writes an operand, and each product is awaited before the pipeline refills its stage or the
next tile is loaded. Each copy of a tile is awaited once. The choice masks the slots that were not written.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import dispatch
from pallas_kernels.attention.packing import Packing
from pallas_kernels.common.mosaic import WGMMA, Interpret, Ref, iota, kernel, product, store_small
from pallas_kernels.common.stream_k import Scalar, StreamK
from pallas_kernels.dispatch import launcher
from pallas_kernels.sparse.hopper.candidates import Candidates, best, in_order, offer
from pallas_kernels.sparse.hopper.query_tiles import QueryTiles, one_token_each, runs_of_tokens
from pallas_kernels.sparse.tiles import BAND, TILES
from pallas_kernels.sparse.xla import Rule

_LARGEST = float(jnp.finfo(jnp.float32).max)


def select_blocks(
    index_q: Float[Array, "tokens kv_heads dim"],
    index_keys: Float[Array, "pages 1 page_size dim"],
    packing: Packing,
    rule: Rule,
) -> Int32[Array, "tokens kv_heads top_blocks"]:
    def launch(tiles: QueryTiles, decode_heads: int | None) -> Int32[Array, "tiles queries top_blocks"]:
        chosen = launcher(functools.partial(_launch, rule, decode_heads))(tiles, index_keys, packing.page_table)
        return chosen[..., : rule.top_blocks]

    if len(index_q) <= len(packing.starts):
        return launch(one_token_each(index_q, packing, BAND), index_q.shape[1])
    tiles, places = runs_of_tokens(index_q, packing, TILES.select_queries)
    chosen = launch(tiles, None).reshape(-1, rule.top_blocks)
    return chosen.at[places].get(mode="fill", fill_value=-1, wrap_negative_indices=False)


def _launch(
    rule: Rule,
    decode_heads: int | None,
    tiles: QueryTiles,
    index_keys: Float[Array, "pages 1 page_size dim"],
    page_table: Int32[Array, "rows pages"],
    *,
    interpret: Interpret,
) -> Int32[Array, "tiles queries places"]:
    count, queries, dim = tiles.q.shape
    if decode_heads:
        resident = min(TILES.select_decode_blocks, dispatch.multiprocessors())
        least, stages = TILES.select_decode_pages, TILES.select_decode_stages
    else:
        resident = 2 * dispatch.multiprocessors()
        least, stages = TILES.select_prefill_pages, TILES.select_prefill_stages
    blocks = min(resident, pl.cdiv(count * page_table.shape[1], least))
    schedule, places = StreamK.build(tiles.own.max(1) + 1, blocks, least), pl.cdiv(rule.top_blocks, 8) * 8
    # The choice reads whole lists, and so past a tile's last slot.
    slots = (blocks + count + (2 * BAND if decode_heads else 2), queries, places)

    score = functools.partial(_scores, rule, stages)
    choose = functools.partial(_choice, rule.top_blocks, bool(decode_heads))
    out = [jax.ShapeDtypeStruct(slots, dtype) for dtype in (jnp.float32, jnp.int32)]
    scratch = plgpu.SMEM((queries, dim), tiles.q.dtype), plgpu.Barrier()
    scores = kernel(score, interpret, {"block": blocks}, out, *scratch, kernel_name="sparse_scores")
    found = Candidates(*scores(tiles, index_keys, page_table, schedule))
    chosen = jax.ShapeDtypeStruct((count, decode_heads or queries, places), jnp.int32)
    grid = {"block": count * (decode_heads or queries // BAND)}
    return kernel(choose, interpret, grid, chosen, kernel_name="sparse_choice")(found, *schedule.slots())


def _scores(
    rule: Rule,
    stages: int,
    tiles: Ref,
    index_keys: Float[Ref, "pages 1 page_size dim"],
    page_table: Int32[Ref, "rows pages"],
    schedule: StreamK,
    scores: Float32[Ref, "slots queries places"],
    blocks: Int32[Ref, "slots queries places"],
    q: Float[Ref, "queries dim"],
    q_loaded: Ref,
) -> None:
    index = lax.axis_index("block")

    def score_pages(tile: Scalar, first: Scalar, count: Scalar) -> None:
        plgpu.copy_gmem_to_smem(tiles.q.at[tile], q, q_loaded)
        row, own = tiles.row[tile], plgpu.load(tiles.own.at[tile], layout=WGMMA.reduce(1), optimized=False)

        def page(step: Scalar) -> tuple[Scalar, int, int, int]:
            found = page_table[row, first + jnp.minimum(step, count - 1)]
            return jnp.clip(found, 0, index_keys.shape[0] - 1), 0, 0, 0

        def step(steps: tuple[Scalar], keys: Ref, held: Candidates) -> Candidates:
            block = first + steps[0]
            # The queries are awaited only now, so that they travel with the first keys.
            pl.when(steps[0] == 0)(lambda: plgpu.barrier_wait(q_loaded))
            score = product(q, keys.transpose((1, 0))).max(1)
            # Infinities are kept for the rule, and NaN ranks last. Only a query's own block, which is forced, can be
            # partly in the future or unwritten, so whole blocks are masked.
            score = jnp.where(score > -_LARGEST, jnp.minimum(score, _LARGEST), -_LARGEST)
            forced = (block < rule.init_blocks) | (block > own - rule.local_blocks)
            return offer(held, jnp.where(block > own, -jnp.inf, jnp.where(forced, jnp.inf, score)), block)

        scores[index + tile], blocks[index + tile] = plgpu.emit_pipeline(
            step,
            grid=(count,),
            in_specs=[plgpu.BlockSpec((None, None, *index_keys.shape[2:]), page)],
            max_concurrent_steps=stages,
            init_carry=Candidates.empty(scores.shape[1:]),
        )(index_keys)

    schedule.walk(index, score_pages)


def _choice(
    top: int,
    decode: bool,
    found: tuple[Ref, Ref],
    firsts: Int32[Ref, " tiles"],
    counts: Int32[Ref, " tiles"],
    out: Int32[Ref, "tiles queries places"],
) -> None:
    shape, parts = (BAND, out.shape[2]), out.shape[1] // (1 if decode else BAND)
    tile, part = lax.div(lax.axis_index("block"), parts), lax.rem(lax.axis_index("block"), parts)
    first, count, band = firsts[tile], counts[tile], pl.ds(part * BAND, BAND)

    def load(index: tuple[Scalar | pl.Slice, ...], written: Array) -> Candidates:
        loaded = Candidates(*(plgpu.load(x.at[index], layout=WGMMA, optimized=False) for x in found))
        return loaded.where(jnp.broadcast_to(written, shape), Candidates.empty(shape))

    def step(index: Scalar, held: Candidates) -> Candidates:
        lists = [load((first + slot, band), slot < count) for slot in (2 * index, 2 * index + 1)]
        return best([held, *lists], top, pooled=False)

    if decode:
        slots = range(0, TILES.select_decode_blocks, BAND)
        lists = [load((pl.ds(first + slot, BAND), part), slot + iota(shape, 0) < count) for slot in slots]
        store_small(out.at[tile, part], in_order(best(lists, top, pooled=True).blocks, top).max(0))
    else:
        held = lax.fori_loop(0, pl.cdiv(count, 2), step, Candidates.empty(shape))
        store_small(out.at[tile, band], in_order(held.blocks, top))
