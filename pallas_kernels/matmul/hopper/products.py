"""The three ops as launches of the kernel, with the little XLA that lies between them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.matmul.dense import MLPWeights, SwiGLU
from pallas_kernels.matmul.hopper.kernel import grouped_matmul
from pallas_kernels.matmul.hopper.ring import Operands
from pallas_kernels.matmul.hopper.widening import arrange
from pallas_kernels.matmul.quantized import QuantizedWeight, Weight, activation_group, format_of, quantize_activations
from pallas_kernels.matmul.routing import route
from pallas_kernels.matmul.tiles import TILES


class _Work(NamedTuple):
    """What the products of one op share."""

    size: int
    """Rows in a tile."""
    experts: Int32[Array, " tiles"] | None
    busy: int
    """How many tiles are expected to have an expert."""
    fp8: bool


def linear(x: Float[Array, "tokens in"], weight: Weight, fp8_activations: bool) -> Float32[Array, "tokens out"]:
    return _product(x, None, (_stack(weight),), _dense_work(len(x), fp8_activations))[: len(x)]


def mlp(
    x: Float[Array, "tokens hidden"], weights: MLPWeights, activation: SwiGLU, fp8_activations: bool
) -> Float32[Array, "tokens hidden"]:
    return _mlp(x, None, _stack(weights), activation, _dense_work(len(x), fp8_activations))[: len(x)]


def routed_mlp(
    x: Float[Array, "tokens hidden"],
    experts: Int32[Array, "tokens chosen"],
    shares: Float32[Array, "tokens chosen"],
    weights: MLPWeights,
    activation: SwiGLU,
    total_experts: int,
    fp8_activations: bool,
) -> Float32[Array, "tokens hidden"]:
    count, average = weights.gate.shape[0], experts.size / total_experts
    # Room for an average expert's tokens twice over, so that most weights are read once.
    size = TILES.tokens(min(len(x), math.ceil(2 * average)))
    routes = route(experts, count, size)
    busy = math.ceil(count * max(min(average, 1), average / size))
    outputs = _mlp(x, routes.sources, weights, activation, _Work(size, routes.experts, busy, fp8_activations))
    # Selected and not multiplied away, since rows without work hold whatever was in memory.
    chosen = shares[..., None] * outputs.at[routes.rows].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(routes.rows[..., None] >= 0, chosen, 0).sum(1)


def _dense_work(tokens: int, fp8: bool) -> _Work:
    size = TILES.tokens(tokens)
    return _Work(size, None, math.ceil(tokens / size), fp8)


def _stack(weights: Any) -> Any:
    return jax.tree.map(lambda array: array[None], weights)


def _mlp(x: Array, sources: Array | None, weights: MLPWeights, activation: SwiGLU, work: _Work) -> Array:
    neurons = _product(x, sources, (weights.gate, weights.up), work, activation)
    return _product(neurons if work.fp8 else neurons.astype(x.dtype), None, (weights.down,), work)


def _product(
    x: Float[Array, "tokens in"],
    sources: Int32[Array, " rows"] | None,
    weights: tuple[Weight, ...],
    work: _Work,
    activation: SwiGLU | None = None,
) -> Float[Array, "rows out"]:
    """`x[sources]` times one stack of matrices, or the activation of its products with two."""

    def tiled(array: Array) -> Array:
        if sources is None:
            return jnp.pad(array, ((0, -len(array) % work.size), (0, 0)))
        return array.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False)

    x_scales = None
    if work.fp8:
        x, x_scales = quantize_activations(x, activation_group(weights[0]))
        x_scales = tiled(x_scales).T
    elif format_of(weights[0]) == "NVFP4":
        x = arrange(x)

    tiles = work.busy if work.experts is None else len(work.experts)
    tiling = TILES.tiling(weights[0], len(weights), work.size, tiles, work.busy, work.fp8)
    operands = Operands(tiled(x), x_scales, tuple(map(_with_plain_exponents, weights)), work.experts)
    if activation and tiling.splits == 1:
        return grouped_matmul(tiling, activation)(operands)
    products = grouped_matmul(tiling, None)(operands).sum(0)
    return activation(*products) if activation else products[0]


def _with_plain_exponents(weight: Weight) -> Weight:
    """Mosaic has E8M0 only on Blackwell, so the kernel takes MXFP8's scales as the integers that they are."""
    if not isinstance(weight, QuantizedWeight) or weight.scales.dtype != jnp.float8_e8m0fnu:
        return weight
    return weight._replace(scales=lax.bitcast_convert_type(weight.scales, jnp.uint8))
