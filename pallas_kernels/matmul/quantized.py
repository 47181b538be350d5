"""Weights that stay quantized in memory and are dequantized only as they are multiplied."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int8, Int32, Shaped, UInt8

from pallas_kernels.dispatch import with_cpu_form

FP8_MAX = 448.0
# Keeps the scale of an all-zero group from being zero.
LEAST_PEAK = 1e-20


class QuantizedWeight(NamedTuple):
    """Values with one scale per block. The blocks tile the matrix exactly, so the two shapes give their size.

    The dtypes say which format this is:

        FP8 blocks   values float8_e4m3fn               scales float32
        MXFP8        values float8_e4m3fn               scales float8_e8m0fnu, which holds a power of two
        NVFP4        values uint8, two E2M1 codes each  scales float8_e4m3fn, and a divisor for the whole matrix
        MXFP4        values uint8, two E2M1 codes each  scales float8_e8m0fnu
        int4         values uint16, four codes each     scales of 16 or 32 bits, which multiply a code less its zero

    Codes are in column order from the lowest nibble up.
    """

    values: Shaped[Array, "*groups out stored_in"]
    scales: Float[Array, "*groups out_blocks in_blocks"]
    divisor: Float32[Array, "*groups 1"] | None = None
    zeros: UInt8[Array, "*groups out in_blocks"] | None = None
    """Without them, int4's zero is 8."""
    g_idx: Int32[Array, "*groups in"] | None = None
    """For int4 in act-order, whose blocks are scattered: the one that each column is in."""

    @property
    def packing(self) -> int:
        """The codes in each of `values`."""
        return 2 * self.values.dtype.itemsize if jnp.issubdtype(self.values.dtype, jnp.integer) else 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.packing * self.values.shape[-1])

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        return self.shape[-2] // self.scales.shape[-2], self.shape[-1] // self.scales.shape[-1]


class AdaptedWeight(NamedTuple):
    """`base + b @ a`, which is never formed. To differentiation, the base is a constant."""

    base: Array | QuantizedWeight
    a: Float[Array, "*groups rank in"]
    b: Float[Array, "*groups out rank"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


Weight = Array | QuantizedWeight | AdaptedWeight


def base_of(weight: Weight) -> Array | QuantizedWeight:
    return weight.base if isinstance(weight, AdaptedWeight) else weight


def format_of(weight: Weight) -> str:
    """One of the names in `QuantizedWeight`, or a plain weight's dtype."""
    if isinstance(weight, AdaptedWeight):
        return format_of(weight.base)
    if not isinstance(weight, QuantizedWeight):
        return weight.dtype.name
    if weight.values.dtype == jnp.uint16:
        return "int4"
    if weight.values.dtype == jnp.uint8:
        return "MXFP4" if weight.divisor is None else "NVFP4"
    return "MXFP8" if weight.scales.dtype == jnp.float8_e8m0fnu else "FP8 blocks"


def activation_group(weight: Weight) -> int:
    """How many columns of FP8 activations share a scale in a product with `weight`."""
    assert isinstance(weight, QuantizedWeight)
    return math.gcd(weight.block[1], 128)


def quantize_activations(
    x: Float[Array, "rows in"], group: int
) -> tuple[Float[Array, "rows in"], Float32[Array, "rows in/group"]]:
    """FP8 values, with a scale for each row and `group` columns."""
    groups = x.astype(jnp.float32).reshape(len(x), -1, group)
    scales = jnp.maximum(jnp.abs(groups).max(-1), LEAST_PEAK) * (1 / FP8_MAX)
    values = jnp.clip(groups * (1 / scales)[..., None], -FP8_MAX, FP8_MAX)
    return values.astype(jnp.float8_e4m3fn).reshape(x.shape), scales


def round_to_fp8(x: Float[Array, "rows in"], weight: Weight) -> Float32[Array, "rows in"]:
    """What `x` is worth once quantized for a product with `weight`. Gradients pass through as if it were exact."""
    x, group = x.astype(jnp.float32), activation_group(weight)
    # The barrier keeps XLA from cancelling the two casts.
    values, scales = lax.optimization_barrier(quantize_activations(lax.stop_gradient(x), group))
    return values.astype(jnp.float32) * scales.repeat(group, axis=1) + (x - lax.stop_gradient(x))


def dequantize(weight: Array | QuantizedWeight, dtype: DTypeLike) -> Float[Array, "*groups out in"]:
    """The weight as ordinary numbers. Quantized weights are constants to differentiation."""
    if not isinstance(weight, QuantizedWeight):
        return weight.astype(dtype)
    values, scales, divisor, zeros, g_idx = weight = lax.stop_gradient(weight)
    scales = scales.astype(jnp.float32) if divisor is None else scales.astype(jnp.float32) / divisor[..., None]
    if g_idx is not None:
        scales, zeros = jax.tree.map(lambda each: jnp.take_along_axis(each, g_idx[..., None, :], -1), (scales, zeros))
    if weight.packing > 1:
        codes = values[..., None] >> 4 * jnp.arange(weight.packing, dtype=values.dtype) & 15
        values = codes if values.dtype == jnp.uint16 else _e2m1_values(codes)
    elif values.dtype == jnp.float8_e4m3fn:
        values = _upcast_e4m3(values)
    *groups, rows, columns = scales.shape
    blocks = values.astype(jnp.float32).reshape(*groups, rows, weight.shape[-2] // rows, columns, -1)
    if format_of(weight) == "int4":
        blocks -= 8 if zeros is None else zeros[..., :, None, :, None]
    return (blocks * scales[..., :, None, :, None]).reshape(weight.shape).astype(dtype)


@with_cpu_form(lambda values: e4m3_values(lax.bitcast_convert_type(values, jnp.int8)))
def _upcast_e4m3(values: Float[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return values.astype(jnp.float32)


def e4m3_values(codes: Int8[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """The exact values of float8_e4m3fn codes, many times faster than a CPU's cast.

    Moved up by seven bits, a code's exponent and mantissa are those of a float16 that is 256 times smaller, subnormals
    included. Only NaN, whose seven bits are all set, needs the exponent's top bit as well.
    """
    bits = (codes.astype(jnp.int16) << 7) & ~0x4000
    bits |= (bits + 0x80) & 0x4000
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 256


def _e2m1_values(codes: UInt8[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign."""
    size = (codes & 7).astype(jnp.float32)
    size = jnp.select([size <= 4, size <= 6], [size / 2, size - 2], 6.0)
    return jnp.where(codes >= 8, -size, size)
