"""Weights that stay quantised in memory and are widened only as they are multiplied."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32


class QuantizedWeight(NamedTuple):
    """Values with one scale per block. The blocks tile the matrix exactly, so the two shapes give their size."""

    values: Float[Array, "*groups out in"]
    scales: Float32[Array, "*groups out_blocks in_blocks"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


Weight = Array | QuantizedWeight


def widen(weight: Weight, dtype: DTypeLike) -> Float[Array, "*groups out in"]:
    """The weight as ordinary numbers. Quantised weights are constants to differentiation."""
    if not isinstance(weight, QuantizedWeight):
        return weight.astype(dtype)
    values, scales = lax.stop_gradient(weight)
    *groups, rows, columns = scales.shape
    blocks = values.astype(jnp.float32).reshape(*groups, rows, values.shape[-2] // rows, columns, -1)
    return (blocks * scales[..., :, None, :, None]).reshape(values.shape).astype(dtype)
