"""One token's query group attending to a list of pages. One warpgroup runs it, and loads for itself.

A group is too small for wgmma's 64 rows, so everything is transposed: a page's keys are the rows, and the queries,
padded to a multiple of 8, are the columns. In verifying they are the groups of several tokens.

Shared memory: the queries, `stages` pages of keys and of values, and one page's weights. With an FP8 cache also their
scales, and one page of dequantized values; the keys are dequantized in registers.
Registers: the output [dim, group], and a page's scores and running sums [keys, group], all float32.

Why it is safe: every product is awaited before the next statement, and Mosaic synchronises the warpgroup before each
copy and each store, so no operand is overwritten in use. One `commit_smem` follows the threads' reads of FP8 keys, and
one their accesses to the values and weights; each precedes the product or the copy that touches that memory next. Every
copy that starts is awaited, so the scratch is idle on return and may be used again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Shaped

from pallas_kernels.attention.hopper.page import HALVES, PAGE, TO_EXPONENT, Scalar, clear_tail, dequantize, fetch
from pallas_kernels.attention.packing import Bounds
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, Queries
from pallas_kernels.attention.softmax import MASKED
from pallas_kernels.attention.tiles import HEAD_DIM, MAX_GROUP
from pallas_kernels.common.mosaic import WGMMA, Ref, iota, product, product_from_registers, zeros

Locate = Callable[[Scalar], tuple[Scalar, Scalar]]
"""From a place in the list to its page, and to how many of that page's first positions are visible."""


class Scratch(NamedTuple):
    """What `attend_pages` needs in shared memory: types for `plgpu.kernel`, which turns them into references."""

    q: Any
    keys: Any
    values: Any
    weights: Any
    key_scales: Any
    value_scales: Any
    wide_values: Any
    q_loaded: Any
    keys_loaded: Any
    values_loaded: Any

    @classmethod
    def build(cls, group: int, dtype: DTypeLike, cache: KVPages, stages: int) -> "Scratch":
        """For padded groups of `dtype`."""
        scaled = cache.key_scales is not None
        pages = plgpu.SMEM((stages, *PAGE), cache.dtype)
        scales = plgpu.SMEM((stages, PAGE_SIZE), jnp.float32) if scaled else None
        loaded = plgpu.Barrier(num_arrivals=1 + scaled, num_barriers=stages)
        q, weights = plgpu.SMEM((group, HEAD_DIM), dtype), plgpu.SMEM((group, PAGE_SIZE), dtype)
        wide = plgpu.SMEM(PAGE, dtype) if scaled else None
        return cls(q, pages, pages, weights, scales, scales, wide, plgpu.Barrier(), loaded, loaded)


def in_groups(q: Queries, kv_heads: int) -> Float[Array, "tokens kv_heads group dim"]:
    """The queries by KV head, each group padded with zeros to a multiple of 8."""
    q = q.reshape(len(q), kv_heads, -1, HEAD_DIM)
    return jnp.pad(q, ((0, 0), (0, 0), (0, -q.shape[2] % 8), (0, 0)))


def attend_pages(
    q: Float[Ref, "group dim"],
    cache: KVPages,
    head: Scalar,
    count: Scalar,
    locate: Locate,
    scratch: Scratch,
    bounds: Callable[[Scalar], Bounds] | None = None,
) -> tuple[Float32[Array, "dim group"], Float32[Array, " group"]]:
    """Attend to `locate(0)` up to `locate(count - 1)`. `q` and the cache are references to global memory.

    Gives the transposed output, zeros if nothing is visible, and the base-2 logarithm of the softmax's denominator.
    `locate` is called only within the list, and a page outside the cache counts as the nearest one inside. `bounds`
    gives the part of a place's page that each query sees. It is asked anew for each page, which saves registers.
    """
    group, stages, scaled = q.shape[0], scratch.keys.shape[0], cache.key_scales is not None
    # Where there are registers for it, the sums stay apart by key, since adding across warps costs two barriers.
    by_key = group <= MAX_GROUP
    keys = cache.keys, cache.key_scales, scratch.keys, scratch.key_scales, scratch.keys_loaded
    values = cache.values, cache.value_scales, scratch.values, scratch.value_scales, scratch.values_loaded

    def page_at(place: Scalar) -> Scalar:
        return jnp.clip(locate(jnp.minimum(place, count - 1))[0], 0, cache.keys.shape[0] - 1)

    def load(page: Scalar, stage: Scalar | int, stored: Ref, scales: Ref, tiles: Ref, smem: Ref, loaded: Ref) -> None:
        fetch(stored, scales, (page, head), tiles.at[stage], smem.at[stage] if scaled else None, loaded.at[stage])

    def load_first(stage: int) -> None:
        page = page_at(jnp.int32(stage))
        load(page, stage, *keys)
        load(page, stage, *values)

    def step(place: Scalar, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, peak, sums = carry
        stage, live = lax.rem(place, stages), locate(place)[1]
        refill, next_page = pl.when(place + stages < count), page_at(place + stages)

        scores = _scores(scratch, stage)
        refill(lambda: load(next_page, stage, *keys))
        if bounds is None:
            scores = jnp.where(iota(scores.shape, 0) < live, scores, -jnp.inf)
        else:
            keys_at, (begins, ends) = iota(scores.shape, 0), bounds(place)
            scores = jnp.where((keys_at >= _down(begins)) & (keys_at < _down(ends)), scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(0))
        weights, shrink = jnp.exp2(scores - _down(new_peak)), jnp.exp2(peak - new_peak)
        sums = _down(shrink) * sums + weights if by_key else shrink * sums + weights.sum(0)

        new = _weighted_values(scratch, stage, weights, live)
        refill(lambda: load(next_page, stage, *values))
        return _down(shrink) * out + new, new_peak, sums

    plgpu.copy_gmem_to_smem(q, scratch.q, scratch.q_loaded)
    for stage in range(stages):
        pl.when(stage < count)(functools.partial(load_first, stage))
    plgpu.barrier_wait(scratch.q_loaded)
    lowest, zero = (plgpu.layout_cast(jnp.full((group,), x, jnp.float32), WGMMA.reduce(0)) for x in (MASKED, 0))
    nothing = zeros((PAGE_SIZE, group)) if by_key else zero
    out, peak, sums = lax.fori_loop(0, count, step, (zeros((HEAD_DIM, group)), lowest, nothing))
    total = jnp.maximum(sums.sum(0) if by_key else sums, 0.5)  # The best visible key alone adds one.
    return out * _down(1 / total), peak + jnp.log2(total)


def store_transposed(destination: Ref, values: Float[Array, "M N"]) -> None:
    """Write to a reference of shape [N, M], in shared or global memory."""
    destination.transpose((1, 0))[...] = plgpu.layout_cast(values, plgpu.Layout.WGMMA_TRANSPOSED)


def _scores(scratch: Scratch, stage: Scalar) -> Float32[Array, "keys group"]:
    plgpu.barrier_wait(scratch.keys_loaded.at[stage])
    keys = scratch.keys.at[stage]
    if scratch.key_scales is None:
        return product(keys, scratch.q.transpose((1, 0))) * TO_EXPONENT
    scores = zeros((PAGE_SIZE, scratch.q.shape[0]))
    for half in HALVES:
        wide = plgpu.load(keys.at[:, half], layout=WGMMA).astype(jnp.float32).astype(scratch.q.dtype)
        scores = product_from_registers(wide, scratch.q.at[:, half].transpose((1, 0)), scores)
    scales = plgpu.load(scratch.key_scales.at[stage], layout=WGMMA.reduce(1)) * TO_EXPONENT
    plgpu.commit_smem()
    return scores * lax.broadcast_in_dim(scales, scores.shape, (0,))


def _weighted_values(
    scratch: Scratch, stage: Scalar, weights: Float32[Array, "keys group"], live: Scalar
) -> Float32[Array, "dim group"]:
    store_transposed(scratch.weights, weights.astype(scratch.weights.dtype))
    plgpu.barrier_wait(scratch.values_loaded.at[stage])
    values = scratch.values.at[stage]
    if scratch.value_scales is not None:
        dequantize(values, scratch.value_scales.at[stage], scratch.wide_values)
        values = scratch.wide_values
    clear_tail(values, live)
    plgpu.commit_smem()
    return product(values.transpose((1, 0)), scratch.weights.transpose((1, 0)))


def _down(each_query: Shaped[Array, " group"]) -> Shaped[Array, "128 group"]:
    """Repeat for each of a page's keys, or each of a head's dimensions: there are as many of both."""
    return lax.broadcast_in_dim(each_query, (PAGE_SIZE, len(each_query)), (1,))
