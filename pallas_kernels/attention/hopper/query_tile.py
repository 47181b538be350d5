"""What a reading warpgroup does for one sequence: a running softmax over the pages in the rings."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.attention.hopper.page import Scalar, to_exponent
from pallas_kernels.attention.hopper.page_ring import Ring
from pallas_kernels.attention.pages import PAGE_SIZE
from pallas_kernels.attention.softmax import MASKED
from pallas_kernels.common.mosaic import WGMMA, Ref, iota, product, product_from_registers, zeros

ROWS = 64

Scores = Float32[Array, "rows keys"]
Mask = Callable[[Scalar | int, Scores], Scores]
"""Takes a page's place among those attended to."""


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
    mask: Mask,
    count: Scalar,
    first_step: Scalar,
    turns: Turns,
    keys: Ring,
    values: Ring,
) -> tuple[Float32[Array, "rows dim"], Float32[Array, " rows"]]:
    """Attend to `count` pages.

    Gives the output, zeros for a row that sees no key, and the base-2 logarithm of the softmax's denominator.
    """

    dim = q.shape[1]
    factor = to_exponent(dim)

    def absorb(place: Scalar | int, scores: Array, out: Array, peak: Array, total: Array) -> Softmax:
        scores = mask(place, scores)
        new_peak = jnp.maximum(peak, scores.max(1) * factor)
        weights, shrink = jnp.exp2(scores * factor - _across(new_peak, PAGE_SIZE)), jnp.exp2(peak - new_peak)
        return Softmax(out * _across(shrink, dim), weights.astype(q.dtype), new_peak, total * shrink + weights.sum(1))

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
    state = lax.fori_loop(1, count, step, absorb(0, scores, zeros((ROWS, dim)), _column(MASKED), _column(0)))
    out = product_from_registers(state.weights, values.take(first_step + count - 1), state.out)
    values.release(first_step + count - 1)
    total = jnp.maximum(state.total, 0.5)  # The best visible key alone adds one.
    return out * _across(1 / total, dim), state.peak + jnp.log2(total)


def causal(position: Scalar, place: Scalar | int, scores: Scores) -> Scores:
    """Hide later keys, given the first row's position from the start of the pages. Most pages have none."""
    lead = position - place * PAGE_SIZE

    def hide() -> Array:
        return jnp.where(iota(scores.shape, 1) <= iota(scores.shape, 0) + lead, scores, -jnp.inf)

    return lax.cond(lead < PAGE_SIZE - 1, hide, lambda: scores)


def _column(value: float) -> Float32[Array, " rows"]:
    return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), WGMMA.reduce(1))


def _across(each_row: Float32[Array, " rows"], width: int) -> Float32[Array, "rows width"]:
    return lax.broadcast_in_dim(each_row, (ROWS, width), (0,))
