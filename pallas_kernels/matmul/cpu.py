"""Products of a few rows in XLA, for a CPU with no compiled kernels. They read each weight once, where it lies.

XLA's dot first copies a chosen expert out of its stack and then repacks it, and for a few rows those two passes cost
three times the product. Here one fused loop picks, upcasts and multiplies the weights, and adds up a few column
ranges of each row. A second, over much less data, finishes the sums.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.common.compat import cpu_product_dtype
from pallas_kernels.matmul.quantized import AdaptedWeight, QuantizedWeight, Weight, e4m3_values

MOST_ROWS = 4
"""Each row is multiplied by itself. Beyond this a dot, which shares its loads between rows, is faster."""
# LLVM vectorises the first loop only if it can unroll the sum whole, which it does up to a size.
_PLAIN_RANGES, _SCALED_RANGES = 16, 8
_LANES = 32


def suits(dtype: DTypeLike, *weights: Weight) -> bool:
    """Whether rows of this dtype can meet these weights here."""

    def readable(weight: Weight) -> bool:
        if isinstance(weight, AdaptedWeight):
            return readable(weight.base)
        if isinstance(weight, QuantizedWeight):
            return weight.values.dtype == jnp.float8_e4m3fn
        return weight.dtype == dtype

    return all(map(readable, weights))


def product_dtype(x: Float[Array, "rows in"], weight: Array | QuantizedWeight) -> jnp.dtype:
    """For a dot. A CPU that multiplies in float32 anyway is a fifth faster from a float32 copy that fits its cache."""
    if isinstance(weight, QuantizedWeight):
        return jnp.dtype(jnp.float32)
    return cpu_product_dtype(x.dtype) if weight.dtype == x.dtype and len(x) >= 128 and weight.size <= 2**22 else x.dtype


def matmul(x: Float[Array, "rows in"], weight: Weight) -> Float32[Array, "rows out"]:
    """`x @ weight.T`."""
    return _multiply(x, weight, lambda matrix: matrix[None])


def pick_matmul(x: Float[Array, "rows in"], stack: Weight, experts: Int[Array, " rows"]) -> Float32[Array, "rows out"]:
    """Each row by its own matrix of the stack. `experts` must be in range."""
    return _multiply(x, stack, lambda stack: stack.at[experts].get(mode="promise_in_bounds"))


def _multiply(x: Float[Array, "rows in"], weight: Weight, pick: Callable[[Array], Array]) -> Float32[Array, "rows out"]:
    def bits(array: Array) -> Array:
        """XLA would upcast a whole stack of narrow floats in order to pick from it, but it leaves integers alone."""
        return pick(lax.bitcast_convert_type(array, f"int{8 * array.dtype.itemsize}"))

    def numbers(array: Array) -> Array:
        return lax.bitcast_convert_type(bits(array), array.dtype).astype(jnp.float32)

    if isinstance(weight, AdaptedWeight):
        a, b = (factor.astype(jnp.float32) for factor in weight[1:])
        return _multiply(x, weight.base, pick) + _multiply(_multiply(x, a, pick), b, pick)
    (rows, columns), out = x.shape, weight.shape[-2]
    x = lax.optimization_barrier(x.astype(jnp.float32))
    if not isinstance(weight, QuantizedWeight):
        ranges = largest_divisor(columns // math.gcd(columns, 8), _PLAIN_RANGES)
        terms = x.reshape(rows, 1, ranges, -1) * numbers(weight).reshape(-1, out, ranges, columns // ranges)
        return _add_up(terms, 2).sum(-1)

    height, lanes = weight.block[0], math.gcd(weight.block[1], _LANES)
    ranges = largest_divisor(columns // lanes, _SCALED_RANGES)
    by_range = (ranges, columns // lanes // ranges)
    scales = lax.optimization_barrier(numbers(weight.scales).repeat(weight.block[1] // lanes, axis=-1))
    values = e4m3_values(bits(weight.values)).reshape(-1, out // height, height, *by_range, lanes)
    terms = x.reshape(rows, 1, 1, *by_range, lanes) * values * scales.reshape(-1, out // height, 1, *by_range, 1)
    return _add_up(terms, 3).reshape(rows, out, -1).sum(-1)


def largest_divisor(number: int, most: int) -> int:
    return max(each for each in range(1, most + 1) if number % each == 0)


def _add_up(terms: Float32[Array, "..."], axis: int) -> Float32[Array, "..."]:
    """A sum that stays in XLA's own fused loop. Spelled `a + b`, it goes to a library that needs `terms` in memory."""
    return lax.optimization_barrier(lax.reduce(terms, np.float32(0), lambda a, b: a - (-b), (axis,)))
