"""Random weights in every format, for the kernel's check against XLA and for benchmarks."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PRNGKeyArray

from pallas_kernels.matmul.quantized import QuantizedWeight, Weight


def random_matrix(
    key: PRNGKeyArray,
    name: str,
    rows: int,
    columns: int,
    block: Sequence[int] = (),
    scale_dtype: str = "bfloat16",
    zeros: bool = False,
) -> Weight:
    """A matrix in the format that `format_of` calls `name`. Its products are about as large as its inputs.

    `block` is the rows and columns that share a scale, if they are not the format's usual ones. The rest is for int4.
    """
    for_values, for_scales = jax.random.split(key)
    values = jax.random.normal(for_values, (rows, columns))

    def scales(*usual: int) -> jax.Array:
        block_rows, block_columns = block or usual
        shape = rows // math.gcd(rows, block_rows), columns // math.gcd(columns, block_columns)
        return 2 ** jax.random.uniform(for_scales, shape, minval=-1.5, maxval=1)

    if name == "int4":
        steps = (scales(1, 32) / 5 * columns**-0.5).astype(scale_dtype)
        points = jax.random.bits(for_scales, steps.shape, jnp.uint8) & 15 if zeros else None
        return QuantizedWeight(jax.random.bits(for_values, (rows, columns // 4), jnp.uint16), steps, zeros=points)
    codes = jax.random.bits(for_values, (rows, columns // 2), jnp.uint8)
    if name == "MXFP4":
        return QuantizedWeight(codes, (scales(1, 32) / 3 * columns**-0.5).astype(jnp.float8_e8m0fnu))
    if name == "NVFP4":
        return QuantizedWeight(codes, scales(1, 16).astype(jnp.float8_e4m3fn), (3 + values[0, :1] / 4) * columns**0.5)
    if name == "MXFP8":
        exponents = (scales(1, 32) * columns**-0.5).astype(jnp.float8_e8m0fnu)
        return QuantizedWeight(values.astype(jnp.float8_e4m3fn), exponents)
    if name == "FP8 blocks":
        return QuantizedWeight(values.astype(jnp.float8_e4m3fn), scales(128, 128) * columns**-0.5)
    return (values * columns**-0.5).astype(name)


def random_stack(key: PRNGKeyArray, count: int, *matrix: Any) -> Weight:
    """Of `random_matrix(key, *matrix)`, drawn one at a time so that the stack is never held in float32."""
    return lax.map(lambda key: random_matrix(key, *matrix), jax.random.split(key, count))
