"""The three ops as launches of the kernel, with the little XLA that lies between them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.common.launches import fusible_sum
from pallas_kernels.matmul.dense import MLPWeights, SwiGLU, einsum
from pallas_kernels.matmul.hopper.dequantize import arrange
from pallas_kernels.matmul.hopper.gather import gather_tiles
from pallas_kernels.matmul.hopper.kernel import grouped_matmul
from pallas_kernels.matmul.hopper.ring import Operands
from pallas_kernels.matmul.hopper.sort import sort_into_tiles, sorts
from pallas_kernels.matmul.quantized import (
    AdaptedWeight,
    QuantizedWeight,
    Weight,
    activation_group,
    base_of,
    quantize_activations,
)
from pallas_kernels.matmul.routing import route
from pallas_kernels.matmul.tiles import CONSUMERS, SLAB, TILES, Tiling


class _Work(NamedTuple):
    """What the products of one op share."""

    size: int
    """Rows in a tile."""
    experts: Int32[Array, " tiles"] | None
    busy: int
    """How many tiles are expected to have an expert."""
    fp8: bool


class _Rows(NamedTuple):
    values: Float[Array, "rows in"]
    scales: Float32[Array, "groups rows"] | None = None


def linear(
    x: Float[Array, "tokens in"], weight: Weight, fp8_activations: bool, narrow: bool = False
) -> Float[Array, "tokens out"]:
    work = _dense_work(len(x), fp8_activations)
    rows, stack = _prepare(x, weight, work), _stack(weight)
    # Splitting so few columns would gain less than the launch that adds the parts up.
    if narrow and not fp8_activations and x.shape[1] <= TILES.unsplit_columns:
        operands, tiling = _plan(rows, (stack,), work, narrow=True)
        return grouped_matmul(tiling, _unchanged)(operands)[0][: len(x)]
    return _product(rows, stack, work)[: len(x)].astype(x.dtype if narrow else jnp.float32)


def _unchanged(product: Array) -> Array:
    return product


def mlp(
    x: Float[Array, "tokens hidden"], weights: MLPWeights, activation: SwiGLU, fp8_activations: bool
) -> Float32[Array, "tokens hidden"]:
    work = _dense_work(len(x), fp8_activations)
    return _mlp(_prepare(x, weights.gate, work), _stack(weights), activation, work, x.dtype)[: len(x)]


def routed_mlp(
    x: Float[Array, "tokens hidden"],
    experts: Int32[Array, "tokens chosen"],
    routing_weights: Float32[Array, "tokens chosen"],
    weights: MLPWeights,
    activation: SwiGLU,
    total_experts: int,
    fp8_activations: bool,
    dtype: DTypeLike | None = None,
) -> Float32[Array, "tokens hidden"]:
    dtype = jnp.dtype(dtype or x.dtype)
    gate, count, average = base_of(weights.gate), weights.gate.shape[0], experts.size / total_experts
    # Room for an average expert's tokens twice over, so that most weights are read once.
    size = TILES.tokens(min(len(x), math.ceil(2 * average)))
    busy = math.ceil(count * max(min(average, 1), average / size))
    if sorts(x, experts) and not fp8_activations:
        tiled, routes = sort_into_tiles(count, size, dtype)(arrange(x, gate), experts)
        work, rows = _Work(size, routes.experts, busy, fp8_activations), _Rows(tiled)
    else:
        routes = route(experts, count, size)
        work = _Work(size, routes.experts, busy, fp8_activations)
        rows = _prepare(x.astype(dtype), gate, work, routes.sources)
    outputs = (_adapted_mlp if isinstance(weights.gate, AdaptedWeight) else _mlp)(
        rows, weights, activation, work, dtype
    )
    # Selected and not multiplied away, since rows without work hold whatever was in memory.
    chosen = routing_weights[..., None] * outputs.at[routes.rows].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(routes.rows[..., None] >= 0, chosen, 0).sum(1)


def _dense_work(tokens: int, fp8: bool) -> _Work:
    size = TILES.tokens(tokens)
    return _Work(size, None, math.ceil(tokens / size), fp8)


def _stack(weights: Any) -> Any:
    return jax.tree.map(lambda array: array[None], weights)


def _mlp(
    x: _Rows, weights: MLPWeights, activation: SwiGLU, work: _Work, dtype: DTypeLike
) -> Float32[Array, "rows out"]:
    operands, tiling = _plan(x, (weights.gate, weights.up), work)
    # An item can finish its activations if it sums all the columns and, for FP8, holds one scale's activations exactly.
    if tiling.splits == 1 and (not work.fp8 or activation_group(weights.down) == CONSUMERS * SLAB):
        activations = _Rows(*grouped_matmul(tiling, activation)(operands))
        activations = activations._replace(values=arrange(activations.values, weights.down))
    else:
        (products,) = grouped_matmul(tiling, None)(operands)
        values = activation(*fusible_sum(products, 0))
        activations = _prepare(values if work.fp8 else values.astype(dtype), weights.down, work)
    return _product(activations, weights.down, work)


def _adapted_mlp(
    x: _Rows, weights: MLPWeights, activation: SwiGLU, work: _Work, dtype: DTypeLike
) -> Float32[Array, "rows out"]:
    """The kernel multiplies by the bases. XLA adds the adapters' small products, and so has the activation too."""
    bases = MLPWeights._make(map(base_of, weights))
    operands, tiling = _plan(x, (bases.gate, bases.up), work)
    gate, up = fusible_sum(grouped_matmul(tiling, None)(operands)[0], 0)
    values = activation(gate + _low_rank(x, weights.gate, work), up + _low_rank(x, weights.up, work))
    activations = _prepare(values.astype(dtype), bases.down, work)
    return _product(activations, bases.down, work) + _low_rank(activations, weights.down, work)


def _low_rank(x: _Rows, weight: Any, work: _Work) -> Float32[Array, "rows out"]:
    """A lone token has one tile for all of its experts."""
    dtype, columns = x.values.dtype, x.values.shape[1]
    a, b = (each.at[work.experts].get(mode="clip").astype(dtype) for each in (weight.a, weight.b))
    a = arrange(a.reshape(-1, columns), weight.base).reshape(a.shape)
    tiles = jnp.broadcast_to(x.values.reshape(-1, work.size, columns), (len(a), work.size, columns))
    return lax.collapse(einsum("tsr,tor->tso", einsum("tsi,tri->tsr", tiles, a).astype(dtype), b), 0, 2)


def _product(x: _Rows, weight: Weight, work: _Work) -> Float32[Array, "rows out"]:
    operands, tiling = _plan(x, (weight,), work)
    (products,) = grouped_matmul(tiling, None)(operands)
    return fusible_sum(products[:, 0], 0)


def _prepare(x: Float[Array, "tokens in"], weight: Weight, work: _Work, sources: Array | None = None) -> _Rows:
    """`x[sources]` in whole tiles, as a product with `weight` takes it."""
    mostly_idle = work.experts is not None and work.size > TILES.small_tokens and len(work.experts) > 2 * work.busy

    def tiled(array: Array) -> Array:
        if sources is None:
            return jnp.pad(array, ((0, -len(array) % work.size), (0, 0)))
        if mostly_idle and array.shape[1] % 128 == 0:
            return gather_tiles(weight.shape[0])(array, sources, work.experts)
        return array.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False)

    if work.fp8:
        values, scales = quantize_activations(x, activation_group(weight))
        return _Rows(tiled(values), tiled(scales).T)
    return _Rows(tiled(arrange(x, weight)))


def _plan(x: _Rows, weights: tuple[Weight, ...], work: _Work, narrow: bool = False) -> tuple[Operands, Tiling]:
    tiles = work.busy if work.experts is None else len(work.experts)
    tiling = TILES.tiling(weights[0], len(weights), work.size, tiles, work.busy, work.fp8, narrow)
    return Operands(x.values, x.scales, tuple(map(_with_plain_exponents, weights)), work.experts), tiling


def _with_plain_exponents(weight: Weight) -> Weight:
    """Mosaic has E8M0 only on Blackwell, so the kernel takes such scales as the integers that they are."""
    if not isinstance(weight, QuantizedWeight) or weight.scales.dtype != jnp.float8_e8m0fnu:
        return weight
    return weight._replace(scales=lax.bitcast_convert_type(weight.scales, jnp.uint8))
