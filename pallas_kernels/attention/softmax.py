"""A running softmax, for attention that meets its keys a few at a time."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from pallas_kernels.matmul.dense import einsum

# Finite, so that a query with nothing to see gives zeros and not NaN.
MASKED = -1e30

Keys = Float[Array, "rows kv_heads keys dim"]
Visible = Bool[Array, "rows #kv_heads queries keys"]


def running_attention(
    q: Float[Array, "rows queries heads dim"],
    kv_heads: int,
    steps: Int[Array, ""],
    load: Callable[[Int[Array, ""]], tuple[Keys, Keys, Visible]],
) -> Float32[Array, "rows queries heads dim"]:
    """Attend over the keys and values of `load(0)` to `load(steps - 1)`, with float32 scores and sums."""
    rows, queries, heads, dim = q.shape
    q = q.reshape(rows, queries, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4)

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, peak, total = carry
        k, v, visible = load(index)
        # A zero weight would not cancel a NaN left in an unwritten position.
        v = jnp.where(visible.any(axis=2)[..., None], v, 0)
        scores = jnp.where(visible[:, :, None], einsum("bhgqd,bhkd->bhgqk", q, k) * dim**-0.5, MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, shrink = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        out = shrink * out + einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v)
        return out, new_peak, shrink * total + weights.sum(-1, keepdims=True)

    column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    out, _, total = lax.fori_loop(0, steps, step, (jnp.zeros(q.shape, jnp.float32), column + MASKED, column))
    return (out / jnp.maximum(total, 1)).transpose(0, 3, 1, 2, 4).reshape(rows, queries, heads, dim)
