"""RMS normalisation, in float32."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float32

from minimax_jax.model.weights import Blueprint


class RMSNorm(nnx.Module):
    """With an `axis`, the features are split over devices, and the caller brings a statistic that spans all of them."""

    def __init__(self, blueprint: Blueprint, axis: str | None = None, eps: float | None = None) -> None:
        self.weight = blueprint.declare("weight", (axis,), jnp.float32)
        self.offset = blueprint.config.norm_offset
        self.eps = eps or blueprint.config.norm_eps

    def __call__(
        self, x: Float32[Array, "*tokens features"], mean_square: Float32[Array, "*tokens 1"] | None = None
    ) -> Float32[Array, "*tokens features"]:
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True) if mean_square is None else mean_square
        return x * lax.rsqrt(mean_square + self.eps) * (self.offset + self.weight[...])


def head_squares(x: Float32[Array, "tokens features"], dim: int) -> Float32[Array, "tokens heads"]:
    return jnp.square(x.reshape(len(x), -1, dim)).sum(-1)
