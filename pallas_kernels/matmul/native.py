"""The products on a CPU's own kernel, which reads each chosen matrix once, where it lies."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.common.compat import cpu_product_dtype
from pallas_kernels.matmul import xla
from pallas_kernels.matmul.dense import MLPWeights, SwiGLU
from pallas_kernels.matmul.quantized import AdaptedWeight, QuantizedWeight, Weight, format_of
from pallas_kernels.native.library import call

MOST_OUTPUTS = 2**26
"""The values of all choices' outputs, which are held together. XLA's loop holds a tile's."""
FEW_ROWS = 32
"""For an average matrix. With more, a CPU's bfloat16 product is left to XLA's dot, since the kernel does not use it."""

_WIDE = ("float32", "bfloat16", "float16")
_SCALES = (*_WIDE, "float8_e4m3fn", "float8_e8m0fnu")
_SHARING_A_LANE = {"float8_e4m3fn": 4, "uint8": 8, "uint16": 8}
_WIDEST_STEP, _ROOM_FOR_A_STEP = 128, 144
"""`kColumns` and `kArranged` of the 4-bit formats at 16 lanes, which need the most room."""


def linear(x: Array, weight: Weight, fp8_activations: bool, narrow: bool = False) -> Float[Array, "tokens out"]:
    if fp8_activations or not _takes(len(x), x.dtype, weight):
        return xla.linear(x, weight, fp8_activations, narrow)
    return _product(x, _only_expert(x), _stacked(weight), x.dtype).astype(x.dtype if narrow else jnp.float32)


def mlp(x: Array, weights: MLPWeights, activation: SwiGLU, fp8_activations: bool) -> Float32[Array, "tokens hidden"]:
    if fp8_activations or not _takes(len(x), x.dtype, *weights):
        return xla.mlp(x, weights, activation, fp8_activations)
    return _expert_outputs(x, _only_expert(x), _stacked(weights), activation, x.dtype)


def routed_mlp(
    x: Array,
    experts: Array,
    routing_weights: Array,
    weights: MLPWeights,
    activation: SwiGLU,
    total: int,
    fp8_activations: bool,
    dtype: DTypeLike,
) -> Float32[Array, "tokens hidden"]:
    fits = x.dtype.name in _WIDE and experts.size * x.shape[1] <= MOST_OUTPUTS
    if fp8_activations or not fits or not _takes(experts.size / total, jnp.dtype(dtype), *weights):
        return xla.routed_mlp(x, experts, routing_weights, weights, activation, total, fp8_activations, dtype)
    outputs = _expert_outputs(x, experts, weights, activation, dtype).reshape(*experts.shape, -1)
    here = (experts >= 0) & (experts < weights.gate.shape[0])
    return (jnp.where(here, routing_weights, 0)[..., None] * outputs).sum(1)


def _takes(rows: float, dtype: jnp.dtype, *weights: Weight) -> bool:
    """The kernel checks no bounds, so this asks for every shape that it relies on."""

    def readable(weight: Weight) -> bool:
        if isinstance(weight, AdaptedWeight):
            (*stack, out, columns), rank = weight.shape, weight.a.shape[-2]
            fits = (weight.a.shape, weight.b.shape) == ((*stack, rank, columns), (*stack, out, rank))
            return fits and rank > 0 and readable(weight.base)
        if not isinstance(weight, QuantizedWeight):
            return weight.dtype == dtype and weight.size > 0
        values, scales, divisor, zeros, g_idx = weight
        if values.dtype.name not in _SHARING_A_LANE or scales.dtype.name not in _SCALES or g_idx is not None:
            return False
        height, width = weight.block
        return (
            (*scales.shape[:-2], height * scales.shape[-2], width * scales.shape[-1]) == weight.shape
            and width % _SHARING_A_LANE[values.dtype.name] == 0
            and values.size > 0
            and (divisor is None or (divisor.shape, divisor.dtype) == ((*values.shape[:-2], 1), jnp.float32))
            and (zeros is None or (zeros.shape, zeros.dtype) == (scales.shape, jnp.uint8))
        )

    if rows > FEW_ROWS and format_of(weights[0]) == cpu_product_dtype(dtype).name == "bfloat16":
        return False
    return rows > 0 and dtype.name in _WIDE and all(map(readable, weights))


def _only_expert(x: Array) -> Int32[np.ndarray, " rows"]:
    return np.zeros(len(x), np.int32)


def _stacked(weights: Any) -> Any:
    return jax.tree.map(lambda array: array[None], weights)


def _expert_outputs(
    x: Float[Array, "rows hidden"], choices: Any, weights: MLPWeights, activation: SwiGLU, dtype: DTypeLike
) -> Float32[Array, "choices hidden"]:
    product, (gate, up, down) = functools.partial(_product, x, choices, dtype=dtype), weights
    fusible = not any(isinstance(each, AdaptedWeight) for each in (gate, up))
    if fusible and _parts(gate)[0].dtype == _parts(up)[0].dtype:
        return _product(product(gate, up=up, activation=activation), choices, down, dtype)
    return _product(activation(product(gate), product(up)), choices, down, dtype)


def _product(
    x: Float[Array, "rows in"],
    choices: Any,
    stack: Weight,
    dtype: DTypeLike,
    up: Weight | None = None,
    activation: SwiGLU | None = None,
) -> Float32[Array, "choices out"]:
    """Each row, rounded to `dtype`, by each of its equally many choices. One outside the stack gives zeros."""
    if isinstance(stack, AdaptedWeight):
        a, b = (factor.astype(jnp.float32) for factor in stack[1:])
        return _product(x, choices, stack.base, dtype) + _product(_product(x, choices, a, dtype), choices, b, "float32")
    out = jax.ShapeDtypeStruct((choices.size, stack.shape[1]), jnp.float32)
    room = jax.ShapeDtypeStruct((len(x), -(-x.shape[1] // _WIDEST_STEP) * _ROOM_FOR_A_STEP), jnp.float32)
    activation = activation or SwiGLU()
    limit = math.inf if activation.limit is None else activation.limit
    settings: Any = jax.tree.map(np.float32, {"alpha": activation.alpha, "limit": limit, "offset": activation.offset})
    arrays = x, jnp.zeros(0, dtype), choices, *_parts(stack), *_parts(up)
    return call("product", (out, room), *arrays, **settings)[0]


def _parts(weight: Any) -> tuple[Any, ...]:
    """Values, scales, divisor and zeros."""
    return weight[:4] if isinstance(weight, QuantizedWeight) else (weight, None, None, None)
