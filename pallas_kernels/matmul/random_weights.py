"""Random weights in every format, for the kernel's check against XLA and for benchmarks."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PRNGKeyArray

from pallas_kernels.matmul.dense import MLPWeights
from pallas_kernels.matmul.quantized import QuantizedWeight, Weight


def random_matrix(key: PRNGKeyArray, name: str, rows: int, columns: int) -> Weight:
    """A matrix in the format that `format_of` calls `name`. Its products are about as large as its inputs."""
    for_values, for_scales = jax.random.split(key)
    values = jax.random.normal(for_values, (rows, columns))

    def scales(block_rows: int, block_columns: int) -> jax.Array:
        shape = rows // math.gcd(rows, block_rows), columns // math.gcd(columns, block_columns)
        return 2 ** jax.random.uniform(for_scales, shape, minval=-1.5, maxval=1)

    if name == "NVFP4":
        codes = jax.random.bits(for_values, (rows, columns // 2), jnp.uint8)
        return QuantizedWeight(codes, scales(1, 16).astype(jnp.float8_e4m3fn), (3 + values[0, :1] / 4) * columns**0.5)
    if name == "MXFP8":
        exponents = (scales(1, 32) * columns**-0.5).astype(jnp.float8_e8m0fnu)
        return QuantizedWeight(values.astype(jnp.float8_e4m3fn), exponents)
    if name == "FP8 blocks":
        return QuantizedWeight(values.astype(jnp.float8_e4m3fn), scales(128, 128) * columns**-0.5)
    return (values * columns**-0.5).astype(name)


def random_experts(key: PRNGKeyArray, name: str, count: int, hidden: int, width: int) -> MLPWeights:
    """Drawn one expert at a time, so that no stack is ever held in float32."""

    def stack(key: PRNGKeyArray, rows: int, columns: int) -> Weight:
        return lax.map(lambda key: random_matrix(key, name, rows, columns), jax.random.split(key, count))

    gate, up, down = jax.random.split(key, 3)
    return MLPWeights(stack(gate, width, hidden), stack(up, width, hidden), stack(down, hidden, width))
