"""Products that accumulate in float32 and never round their result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from pallas_kernels.compat import WIDENS_BFLOAT16
from pallas_kernels.matmul.quantized import Weight, widen


def einsum(subscripts: str, a: Array, b: Array) -> Float32[Array, "..."]:
    """Float32 operands ask for full precision, which a GPU would otherwise cut to TF32."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def matmul(x: Float[Array, "rows in"], weight: Weight) -> Float32[Array, "rows out"]:
    """`x @ weight.T` in the dtype of `x`, for a weight stored [out, in]."""
    if WIDENS_BFLOAT16 and x.shape[0] == 1 and x.dtype == jnp.bfloat16:
        # Only a product with a single row widens the weight first.
        return matmul(jnp.pad(x, ((0, 1), (0, 0))), weight)[:1]
    return einsum("mk,nk->mn", x, widen(weight, x.dtype))


class MLPWeights(NamedTuple):
    """One MLP's matrices, or every expert's stacked on a leading axis."""

    gate: Weight
    up: Weight
    down: Weight


def mlp(x: Float[Array, "rows hidden"], weights: MLPWeights) -> Float32[Array, "rows hidden"]:
    neurons = jax.nn.silu(matmul(x, weights.gate)) * matmul(x, weights.up)
    return matmul(neurons.astype(x.dtype), weights.down)
