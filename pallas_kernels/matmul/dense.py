"""Products that accumulate in float32 and never round their result."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from pallas_kernels.dispatch import with_cpu_form
from pallas_kernels.matmul import cpu
from pallas_kernels.matmul.quantized import AdaptedWeight, QuantizedWeight, Weight, dequantize, round_to_fp8

GateAndUp = tuple[Float32[Array, "rows width"], Float32[Array, "rows width"]]


@with_cpu_form(cpu.suits)
def reads_in_place(dtype: jnp.dtype, *weights: Weight) -> bool:
    """Whether a few rows meet these weights in the loop of `cpu.py`."""
    return False


def einsum(subscripts: str, a: Array, b: Array) -> Float32[Array, "..."]:
    """Float32 operands ask for full precision, which a GPU would otherwise cut to TF32."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def matmul(x: Float[Array, "rows in"], weight: Weight, fp8_activations: bool = False) -> Float32[Array, "rows out"]:
    """`x @ weight.T` in the dtype of `x`, for a weight stored [out, in]."""
    if isinstance(weight, AdaptedWeight):
        return matmul(x, lax.stop_gradient(weight.base), fp8_activations) + low_rank(x, weight)
    if fp8_activations:
        # In float32, because the tensor cores apply both scales after the product and so round neither operand again.
        return matmul(round_to_fp8(x, weight), weight)
    few = 0 < len(x) <= cpu.MOST_ROWS
    return _few_rows(x, weight) if few and reads_in_place(x.dtype, weight) else _dot(x, weight)


def low_rank(x: Float[Array, "rows in"], weight: AdaptedWeight) -> Float32[Array, "rows out"]:
    """What an adapter adds to the product."""
    return _product(_product(x, weight.a.astype(x.dtype)).astype(x.dtype), weight.b.astype(x.dtype))


def _dot(x: Float[Array, "rows in"], weight: Array | QuantizedWeight) -> Float32[Array, "rows out"]:
    x = x.astype(_product_dtype(x, weight))
    if not isinstance(weight, QuantizedWeight) or weight.packing == 1 or math.prod(weight.shape) <= _most_widened():
        return _product(x, dequantize(weight, x.dtype))
    rows, columns = weight.shape
    height = cpu.largest_divisor(rows, max(_most_widened() // columns, 1))

    @jax.checkpoint  # or the backward pass would keep every tile
    def multiply(x: Array, first: Array) -> Array:
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=height)
        values, scales, zeros = jax.tree.map(cut, (weight.values, weight.scales, weight.zeros))
        return _product(x, dequantize(weight._replace(values=values, scales=scales, zeros=zeros), x.dtype))

    return lax.map(functools.partial(multiply, x), jnp.arange(0, rows, height)).swapaxes(0, 1).reshape(len(x), rows)


@with_cpu_form(lambda: 2**20)
def _most_widened() -> int:
    """The values of a 4-bit matrix that are widened at once. They stay in the cache, and on a GPU make few launches."""
    return 2**23


@with_cpu_form(cpu.product_dtype)
def _product_dtype(x: Float[Array, "rows in"], weight: Array | QuantizedWeight) -> jnp.dtype:
    return x.dtype


@jax.custom_jvp
def _product(x: Float[Array, "rows in"], weight: Float[Array, "out in"]) -> Float32[Array, "rows out"]:
    return einsum("mk,nk->mn", x, weight)


@_product.defjvp
def _product_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Tangents are bfloat16 where the operands are, or each product of the backward pass would be a float32 one."""

    def narrow(x: Array, weight: Array) -> Array:
        return jnp.einsum("mk,nk->mn", x, weight) if x.dtype == jnp.bfloat16 else einsum("mk,nk->mn", x, weight)

    return _product(*primals), jax.jvp(narrow, primals, tangents)[1].astype(jnp.float32)


_few_rows = jax.custom_jvp(cpu.matmul)
_few_rows.defjvp(lambda primals, tangents: (_few_rows(*primals), jax.jvp(_dot, primals, tangents)[1]))


class MLPWeights(NamedTuple):
    """One MLP's matrices, or every expert's stacked on a leading axis."""

    gate: Weight
    up: Weight
    down: Weight


@dataclass(frozen=True)
class SwiGLU:
    """With its defaults, `silu(gate) * up`."""

    alpha: float = 1.0
    limit: float | None = None
    offset: float = 0.0

    def __call__(self, gate: Float32[Array, "*shape"], up: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        if self.limit is not None:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return (up + self.offset) * gate * jax.nn.sigmoid(self.alpha * gate)


def mlp(
    x: Float[Array, "rows hidden"],
    weights: MLPWeights,
    activation: SwiGLU,
    fp8_activations: bool = False,
) -> Float32[Array, "rows hidden"]:
    return project_down(gate_and_up(x, weights, fp8_activations), weights.down, activation, fp8_activations, x.dtype)


def gate_and_up(x: Float[Array, "rows hidden"], weights: MLPWeights, fp8_activations: bool) -> GateAndUp:
    return matmul(x, weights.gate, fp8_activations), matmul(x, weights.up, fp8_activations)


def project_down(
    inputs: GateAndUp,
    down: Weight,
    activation: SwiGLU,
    fp8_activations: bool,
    dtype: jnp.dtype,
    routing_weights: Float32[Array, " rows"] | None = None,
) -> Float32[Array, "rows hidden"]:
    """`routing_weights` scale each row before the product, so their gradient does not need its result."""
    activations = activation(*inputs) if routing_weights is None else routing_weights[:, None] * activation(*inputs)
    return matmul(activations if fp8_activations else activations.astype(dtype), down, fp8_activations)
