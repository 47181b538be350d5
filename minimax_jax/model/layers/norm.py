"""RMS normalisation, in float32."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float32

from minimax_jax.model.sharding import device_count, sum_over_devices
from minimax_jax.model.weights import Blueprint


class RMSNorm(nnx.Module):
    """With an `axis`, the features are split over devices and the norm still spans all of them."""

    def __init__(self, blueprint: Blueprint, axis: str | None = None, eps: float | None = None) -> None:
        self.weight = blueprint.declare("weight", (axis,), jnp.float32)
        self.offset = blueprint.config.norm_offset
        self.eps = eps or blueprint.config.norm_eps
        self.split = axis is not None

    def __call__(self, x: Float32[Array, "*tokens features"]) -> Float32[Array, "*tokens features"]:
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
        if self.split:
            # Slices are equal in size and repeated equally often, so the mean of their means is the whole's mean.
            mean_square = sum_over_devices(mean_square) / device_count()
        return x * lax.rsqrt(mean_square + self.eps) * (self.offset + self.weight[...])
