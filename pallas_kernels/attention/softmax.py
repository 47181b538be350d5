"""A running softmax, for attention that meets its keys a few at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from pallas_kernels.dispatch import with_cpu_form
from pallas_kernels.matmul.dense import einsum

# Finite, so that a query with nothing to see gives zeros and not NaN.
MASKED = -1e30

Keys = Float[Array, "rows kv_heads keys dim"]
Visible = Bool[Array, "rows #kv_heads queries keys"]


@with_cpu_form(lambda v: v.astype(jnp.float32))
def _operand(v: Array) -> Array:
    """The values as they meet the weights. No CPU rounds those, whichever dtype it multiplies keys in."""
    return v


class Running(NamedTuple):
    """The weighted values so far, the largest score, and the sum of the weights, in which that score counts as 1."""

    out: Float32[Array, "*heads group queries dim"]
    peak: Float32[Array, "*heads group queries 1"]
    total: Float32[Array, "*heads group queries 1"]

    @staticmethod
    def start(shape: tuple[int, ...]) -> "Running":
        column = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return Running(jnp.zeros(shape, jnp.float32), column + MASKED, column)

    def meet(
        self,
        q: Float[Array, "*heads group queries dim"],
        k: Float[Array, "*heads keys dim"],
        v: Float[Array, "*heads keys dim"],
        visible: Bool[Array, "*#heads queries keys"] | None = None,
    ) -> "Running":
        scores = einsum("...gqd,...kd->...gqk", q, k) * q.shape[-1] ** -0.5
        v = _operand(v)
        if visible is not None:
            # A zero weight would not cancel a NaN left in an unwritten position.
            v = jnp.where(visible.any(axis=-2)[..., None], v, 0)
            scores = jnp.where(visible[..., None, :, :], scores, MASKED)
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights, shrink = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        out = shrink * self.out + einsum("...gqk,...kd->...gqd", weights.astype(v.dtype), v)
        return Running(out, peak, shrink * self.total + weights.sum(-1, keepdims=True))

    def result(self) -> Float32[Array, "*heads group queries dim"]:
        # A maximum may skip NaN, which must not pass for having seen nothing.
        return jnp.where((self.peak == MASKED) & ~jnp.isnan(self.total), 0, self.out / jnp.maximum(self.total, 1))


def running_attention(
    q: Float[Array, "rows queries heads dim"],
    kv_heads: int,
    steps: Int[Array, ""],
    load: Callable[[Int[Array, ""]], tuple[Keys, Keys, Visible]],
) -> Float32[Array, "rows queries heads dim"]:
    """Attend over the keys and values of `load(0)` to `load(steps - 1)`, with float32 scores and sums."""
    rows, queries, heads, dim = q.shape
    q = q.reshape(rows, queries, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4)
    running = lax.fori_loop(0, steps, lambda index, running: running.meet(q, *load(index)), Running.start(q.shape))
    return running.result().transpose(0, 3, 1, 2, 4).reshape(rows, queries, heads, dim)
