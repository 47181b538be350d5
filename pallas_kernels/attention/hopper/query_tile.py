"""What a reader of `prefill_kernel.py` does for one sequence: a running softmax over the pages in the rings."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.attention.hopper.page import TO_EXPONENT, Scalar
from pallas_kernels.attention.hopper.page_ring import Ring
from pallas_kernels.attention.pages import PAGE_SIZE
from pallas_kernels.attention.softmax import MASKED
from pallas_kernels.attention.tiles import HEAD_DIM
from pallas_kernels.common.mosaic import WGMMA, Ref, iota, product, product_from_registers, zeros

ROWS = 64


class Turns(NamedTuple):
    """The right to issue products, which two readers pass back and forth."""

    barriers: Ref
    reader: Scalar

    def take(self) -> None:
        plgpu.barrier_wait(self.barriers.at[self.reader])

    def give(self) -> None:
        plgpu.barrier_arrive(self.barriers.at[1 - self.reader])


class Softmax(NamedTuple):
    """The latest page's weights are in `total`, and not yet in `out`."""

    out: Float32[Array, "rows dim"]
    weights: Float[Array, "rows keys"]
    peak: Float32[Array, " rows"]
    total: Float32[Array, " rows"]


def attend_tile(
    q: Float[Ref, "rows dim"],
    position: Scalar,
    count: Scalar,
    first_step: Scalar,
    turns: Turns,
    keys: Ring,
    values: Ring,
) -> tuple[Float32[Array, "rows dim"], Float32[Array, " rows"]]:
    """Attend from consecutive positions to `count` pages, from whose start `position` counts to the first query.

    Gives the output, zeros for a row that sees no key, and the base-2 logarithm of the softmax's denominator.
    """

    def absorb(place: Scalar | int, scores: Array, out: Array, peak: Array, total: Array) -> Softmax:
        scores = _causal(scores, position - place * PAGE_SIZE)
        new_peak = jnp.maximum(peak, scores.max(1) * TO_EXPONENT)
        weights, shrink = jnp.exp2(scores * TO_EXPONENT - _across(new_peak)), jnp.exp2(peak - new_peak)
        return Softmax(out * _across(shrink), weights.astype(q.dtype), new_peak, total * shrink + weights.sum(1))

    def step(place: Scalar, state: Softmax) -> Softmax:
        key_tile, value_tile = keys.take(first_step + place), values.take(first_step + place - 1)

        def multiply(scores: Ref) -> tuple[Array, Array]:
            turns.take()
            plgpu.wgmma(scores, q, key_tile.transpose((1, 0)))
            out = product_from_registers(state.weights, value_tile, state.out, meanwhile=turns.give)
            return scores[...], out

        scores, out = pl.run_scoped(multiply, plgpu.ACC((ROWS, PAGE_SIZE), jnp.float32))
        keys.release(first_step + place)
        values.release(first_step + place - 1)
        return absorb(place, scores, out, state.peak, state.total)

    scores = product(q, keys.take(first_step).transpose((1, 0)))
    keys.release(first_step)
    state = lax.fori_loop(1, count, step, absorb(0, scores, zeros((ROWS, HEAD_DIM)), _column(MASKED), _column(0)))
    out = product_from_registers(state.weights, values.take(first_step + count - 1), state.out)
    values.release(first_step + count - 1)
    total = jnp.maximum(state.total, 0.5)  # The best visible key alone adds one.
    return out * _across(1 / total), state.peak + jnp.log2(total)


def _causal(scores: Float32[Array, "rows keys"], lead: Scalar) -> Float32[Array, "rows keys"]:
    """Hide later keys, given the first row's position within the page. Most pages have none."""

    def hide() -> Array:
        return jnp.where(iota(scores.shape, 1) <= iota(scores.shape, 0) + lead, scores, -jnp.inf)

    return lax.cond(lead < PAGE_SIZE - 1, hide, lambda: scores)


def _column(value: float) -> Float32[Array, " rows"]:
    return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), WGMMA.reduce(1))


def _across(each_row: Float32[Array, " rows"]) -> Float32[Array, "rows 128"]:
    """Repeat for each of a page's keys, or each of a head's dimensions: there are as many of both."""
    return lax.broadcast_in_dim(each_row, (ROWS, PAGE_SIZE), (0,))
