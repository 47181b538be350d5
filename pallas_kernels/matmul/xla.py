"""Routed experts in plain XLA: sort the tokens' choices by expert, then run one tile of one expert at a time.

The cost follows the choices, not the number of experts, and no token is dropped however uneven the routing.
`lax.ragged_dot` takes the place of that loop only where XLA has a real grouped product for it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.common.compat import pin_to_loop
from pallas_kernels.common.runs import Carry, Run, fold_runs, sort_items
from pallas_kernels.dispatch import has_grouped_product, with_cpu_form
from pallas_kernels.matmul import cpu
from pallas_kernels.matmul.dense import (
    GateAndUp,
    MLPWeights,
    SwiGLU,
    gate_and_up,
    matmul,
    mlp,
    project_down,
    reads_in_place,
)
from pallas_kernels.matmul.quantized import AdaptedWeight, QuantizedWeight, Weight

__all__ = ["linear", "mlp", "routed_mlp"]

STREAMED_CHOICES = 16
MOST_KEPT = 2**25
"""Values of a layer's gate: 256 MiB with its up."""


class _Tile(NamedTuple):
    """Choices of one expert. In the places that they do not fill, the indices are out of range and the rest is zero."""

    expert: Int[Array, ""]
    choices: Int[Array, " size"]
    tokens: Int[Array, " size"]
    x: Float[Array, "size hidden"]
    routing_weights: Float32[Array, " size"]
    weights: MLPWeights


def linear(x: Array, weight: Weight, fp8_activations: bool, narrow: bool = False) -> Float[Array, "tokens out"]:
    return matmul(x, weight, fp8_activations).astype(x.dtype if narrow else jnp.float32)


def routed_mlp(
    x: Array,
    experts: Array,
    routing_weights: Array,
    weights: MLPWeights,
    activation: SwiGLU,
    total: int,
    fp8_activations: bool,
    dtype: DTypeLike | None = None,
) -> Float32[Array, "tokens hidden"]:
    x = x.astype(dtype or x.dtype)
    if has_grouped_product() and all(isinstance(weight, jax.Array) for weight in weights):
        return _ragged_mlp(x, experts, routing_weights, weights, activation)
    # Room for the tokens of an average one of the `total` experts twice over, so that most weights are read once.
    size = min(len(x), next((size for size in (4, 8, 16, 32, 64) if size * total >= 2 * experts.size), 128))
    return tiled_mlp(x, experts, routing_weights, weights, size, activation, fp8_activations)


def _ragged_mlp(x: Array, experts: Array, routing_weights: Array, weights: MLPWeights, activation: SwiGLU) -> Array:
    """For plain weights. It has no loop, which AMD's graphs cannot hold."""
    count = weights.gate.shape[0]
    here = (experts >= 0) & (experts < count)
    keys = jnp.where(here, experts, count).ravel()
    order, sizes = jnp.argsort(keys), jnp.bincount(keys, length=count)
    live = here.ravel()[order, None]  # Rows past the last group may hold anything.

    def product(rows: Array, stack: Any) -> Array:
        precision = lax.Precision.HIGHEST if rows.dtype == jnp.float32 else None
        products = lax.ragged_dot(jnp.where(live, rows, 0), stack.mT, sizes, precision, jnp.float32)
        return jnp.where(live, products, 0)

    rows = x[order // experts.shape[1]]
    outputs = product(activation(product(rows, weights.gate), product(rows, weights.up)).astype(x.dtype), weights.down)
    return (jnp.where(here, routing_weights, 0)[..., None] * outputs[jnp.argsort(order)].reshape(*here.shape, -1)).sum(
        1
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def tiled_mlp(
    x: Float[Array, "tokens hidden"],
    experts: Int[Array, "tokens chosen"],
    routing_weights: Float32[Array, "tokens chosen"],
    weights: MLPWeights,
    size: int,
    activation: SwiGLU,
    fp8_activations: bool = False,
) -> Float32[Array, "tokens hidden"]:
    if size <= cpu.MOST_ROWS and not fp8_activations and reads_in_place(x.dtype, *weights):
        return _choice_by_choice(x, experts, routing_weights, weights, activation)

    def add(out: Array, tile: _Tile) -> Array:
        outputs = mlp(tile.x, tile.weights, activation, fp8_activations)
        return out.at[tile.tokens].add(tile.routing_weights[:, None] * outputs, mode="drop")

    return _fold_tiles(add, jnp.zeros(x.shape, jnp.float32), (x, experts, routing_weights, weights), size)


def _choice_by_choice(
    x: Array, experts: Array, routing_weights: Array, weights: MLPWeights, activation: SwiGLU
) -> Array:
    """For a CPU and few tokens an expert. In order of expert, a second choice finds its weights still in the cache."""
    count, size = weights.gate.shape[0], min(experts.size, STREAMED_CHOICES)

    def run(x: Array, experts: Array, routing_weights: Array, weights: MLPWeights) -> Array:
        product = functools.partial(cpu.pick_matmul, experts=jnp.clip(experts, 0, count - 1))
        activations = activation(product(x, weights.gate), product(x, weights.up))
        outputs = product(activations.astype(x.dtype), weights.down)
        return jnp.where(_keys(experts, count)[:, None] >= 0, routing_weights[:, None] * outputs, 0)

    if experts.size == size:
        outputs = run(x.repeat(experts.shape[1], axis=0), experts.ravel(), routing_weights.ravel(), weights)
        return outputs.reshape(*experts.shape, -1).sum(1)

    keys, order = sort_items(_keys(experts, count), size)

    def step(index: Array, out: Array) -> Array:
        window, choices = (lax.dynamic_slice_in_dim(column, index * size, size) for column in (keys, order))
        tokens = choices // experts.shape[1]
        pinned = jax.tree.map(lambda stack: pin_to_loop(stack, index, always=True), weights)
        outputs = run(
            x.at[tokens].get(mode="clip"), window, routing_weights.ravel().at[choices].get(mode="clip"), pinned
        )
        return out.at[tokens].add(outputs, mode="drop")

    return lax.fori_loop(0, -(-jnp.sum(keys < count) // size), step, jnp.zeros(x.shape, jnp.float32))


def _keys(experts: Array, count: int) -> Int[Array, " choices"]:
    return jnp.where(experts < count, experts, -1).ravel()


def _fold_tiles(visit: Callable[[Carry, _Tile], Carry], start: Carry, inputs: tuple, size: int) -> Carry:
    x, experts, routing_weights, weights = inputs

    def step(carry: Carry, run: Run) -> Carry:
        tokens = run.members // experts.shape[1]
        tile = _Tile(
            expert=run.key,
            choices=run.members,
            tokens=tokens,
            x=pin_to_loop(x, run.key).at[tokens].get(mode="fill", fill_value=0),
            routing_weights=routing_weights.ravel().at[run.members].get(mode="fill", fill_value=0),
            weights=jax.tree.map(lambda stack: pin_to_loop(stack, run.key)[run.key], weights),
        )
        return visit(carry, tile)

    return fold_runs(step, start, _keys(experts, weights.gate.shape[0]), size, _small_tile(size))


@with_cpu_form(lambda size: size // 4 if size >= 64 else None)
def _small_tile(size: int) -> int | None:
    """A CPU pays for every row of padding, and a GPU for every step."""
    return None


def _forward(
    x: Array, experts: Array, routing_weights: Array, weights: MLPWeights, size: int, activation: SwiGLU, fp8: bool
) -> tuple[Array, tuple]:
    """It keeps each choice's gate and up for the backward pass, unless they would take too much memory."""
    inputs, shape = (x, experts, routing_weights, weights), (experts.size, weights.gate.shape[1])
    if math.prod(shape) > MOST_KEPT:
        return tiled_mlp(*inputs, size, activation, fp8), (inputs, None)

    def add(carry: tuple[Array, GateAndUp], tile: _Tile) -> tuple[Array, GateAndUp]:
        (out, kept), products = carry, gate_and_up(tile.x, tile.weights, fp8)
        outputs = tile.routing_weights[:, None] * project_down(products, tile.weights.down, activation, fp8, x.dtype)
        kept = jax.tree.map(lambda whole, part: whole.at[tile.choices].set(part, mode="drop"), kept, products)
        return out.at[tile.tokens].add(outputs, mode="drop"), kept

    zeros = jnp.zeros(shape, jnp.float32)
    out, kept = _fold_tiles(add, (jnp.zeros(x.shape, jnp.float32), (zeros, zeros)), inputs, size)
    return out, (inputs, kept)


def _backward(
    size: int, activation: SwiGLU, fp8_activations: bool, saved: tuple, d_out: Array
) -> tuple[Array, None, Array, MLPWeights]:
    """JAX cannot reverse a loop whose length is only known at run time, so this walks the tiles again."""
    (x, experts, routing_weights, weights), kept = saved

    def without_constants(weight: Weight) -> Any:
        """Quantized and adapted weights have no gradient, and so need no room for one."""
        if isinstance(weight, AdaptedWeight):
            return weight._replace(base=None)  # type: ignore[arg-type]
        return None if isinstance(weight, QuantizedWeight) else weight

    def trained(weights: MLPWeights) -> MLPWeights:
        return MLPWeights._make(map(without_constants, weights))

    def part(choices: Array, x: Array, routing_weights: Array, weights: MLPWeights) -> Array:
        products = gate_and_up(x, weights, fp8_activations)
        if kept is not None:
            products = _known(
                products, jax.tree.map(lambda each: each.at[choices].get(mode="fill", fill_value=0), kept)
            )
        return project_down(products, weights.down, activation, fp8_activations, x.dtype, routing_weights)

    def add(totals: tuple[Array, Array, MLPWeights], tile: _Tile) -> tuple[Array, Array, MLPWeights]:
        _, pull_back = jax.vjp(functools.partial(part, tile.choices), tile.x, tile.routing_weights, tile.weights)
        d_x, d_routing_weights, d_weights = pull_back(d_out.at[tile.tokens].get(mode="fill", fill_value=0))
        places = tile.tokens, tile.choices, jax.tree.map(lambda _: tile.expert, totals[2])
        parts = d_x, d_routing_weights, trained(d_weights)
        return jax.tree.map(lambda total, at, part: total.at[at].add(part, mode="drop"), totals, places, parts)

    inputs = x, routing_weights.ravel(), trained(weights)
    zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, jnp.float32), inputs)
    totals = _fold_tiles(add, zeros, saved[0], size)
    d_x, d_routing_weights, d_weights = jax.tree.map(lambda total, like: total.astype(like.dtype), totals, inputs)
    return d_x, None, d_routing_weights.reshape(experts.shape), d_weights


@jax.custom_jvp
def _known(computed: GateAndUp, values: GateAndUp) -> GateAndUp:
    """The derivative of the first, with the equal values of the second, so that the first need not be computed."""
    return values


_known.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
tiled_mlp.defvjp(_forward, _backward)
