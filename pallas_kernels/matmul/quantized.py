"""Weights that stay quantised in memory and are widened only as they are multiplied."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Shaped, UInt8


class QuantizedWeight(NamedTuple):
    """Values with one scale per block. The blocks tile the matrix exactly, so the two shapes give their size.

    The dtypes say which format this is:

        FP8 blocks   values float8_e4m3fn               scales float32
        MXFP8        values float8_e4m3fn               scales float8_e8m0fnu, which holds a power of two
        NVFP4        values uint8, two E2M1 codes each  scales float8_e4m3fn, and a divisor for the whole matrix
    """

    values: Shaped[Array, "*groups out stored_in"]
    scales: Float[Array, "*groups out_blocks in_blocks"]
    divisor: Float32[Array, "*groups 1"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, columns = self.values.shape
        return (*leading, 2 * columns if self.values.dtype == jnp.uint8 else columns)


Weight = Array | QuantizedWeight


def widen(weight: Weight, dtype: DTypeLike) -> Float[Array, "*groups out in"]:
    """The weight as ordinary numbers. Quantised weights are constants to differentiation."""
    if not isinstance(weight, QuantizedWeight):
        return weight.astype(dtype)
    values, scales, divisor = lax.stop_gradient(weight)
    values = _unpack(values) if values.dtype == jnp.uint8 else values.astype(jnp.float32)
    scales = scales.astype(jnp.float32) if divisor is None else scales.astype(jnp.float32) / divisor[..., None]
    *groups, rows, columns = scales.shape
    blocks = values.reshape(*groups, rows, values.shape[-2] // rows, columns, -1)
    return (blocks * scales[..., :, None, :, None]).reshape(values.shape).astype(dtype)


def _unpack(packed: UInt8[Array, "*rows half"]) -> Float32[Array, "*rows 2*half"]:
    """The low nibble comes first. Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign."""
    codes = jnp.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
    size = (codes & 7).astype(jnp.float32)
    size = jnp.select([size <= 4, size <= 6], [size / 2, size - 2], 6.0)
    return jnp.where(codes >= 8, -size, size)
