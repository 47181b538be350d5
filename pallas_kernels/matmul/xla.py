"""Routed experts in plain XLA: sort the tokens' choices by expert, then run one tile of one expert at a time.

The cost follows the choices, not the number of experts, and no token is dropped however uneven the routing.
`lax.ragged_dot` is no substitute, since it multiplies every row by every expert and masks the result.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.compat import pin_to_loop
from pallas_kernels.matmul.dense import MLPWeights, SwiGLU, mlp
from pallas_kernels.matmul.dense import matmul as linear
from pallas_kernels.matmul.quantized import QuantizedWeight

__all__ = ["linear", "mlp", "routed_mlp"]

Carry = TypeVar("Carry")


class _Tile(NamedTuple):
    """Choices of one expert. In the places that they do not fill, the indices are out of range and the rest is zero."""

    expert: Int[Array, ""]
    choices: Int[Array, " size"]
    tokens: Int[Array, " size"]
    x: Float[Array, "size hidden"]
    shares: Float32[Array, " size"]
    weights: MLPWeights


def routed_mlp(
    x: Array, experts: Array, shares: Array, weights: MLPWeights, activation: SwiGLU, total: int, fp8_activations: bool
) -> Float32[Array, "tokens hidden"]:
    # Room for the tokens of an average one of the `total` experts twice over, so that most weights are read once.
    size = min(len(x), next((size for size in (4, 8, 16, 32, 64) if size * total >= 2 * experts.size), 128))
    return tiled_mlp(x, experts, shares, weights, size, activation, fp8_activations)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def tiled_mlp(
    x: Float[Array, "tokens hidden"],
    experts: Int[Array, "tokens chosen"],
    shares: Float32[Array, "tokens chosen"],
    weights: MLPWeights,
    size: int,
    activation: SwiGLU,
    fp8_activations: bool = False,
) -> Float32[Array, "tokens hidden"]:
    def add(out: Array, tile: _Tile) -> Array:
        outputs = mlp(tile.x, tile.weights, activation, fp8_activations)
        return out.at[tile.tokens].add(tile.shares[:, None] * outputs, mode="drop")

    return _fold_tiles(add, jnp.zeros(x.shape, jnp.float32), x, experts, shares, weights, size)


def _fold_tiles(
    visit: Callable[[Carry, _Tile], Carry],
    start: Carry,
    x: Array,
    experts: Array,
    shares: Array,
    weights: MLPWeights,
    size: int,
) -> Carry:
    count, per_token = weights.gate.shape[0], experts.shape[1]
    # Skipped choices sort last, and a tile more of them lets the final tile be sliced whole.
    keys = jnp.pad(
        jnp.where((experts >= 0) & (experts < count), experts, count).ravel(), (0, size), constant_values=count
    )
    keys, order = lax.sort_key_val(keys, jnp.arange(len(keys)))

    def step(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        first, carry = state
        window = lax.dynamic_slice_in_dim(keys, first, size)
        expert, filled = window[0], window == window[0]
        choices = jnp.where(filled, lax.dynamic_slice_in_dim(order, first, size), experts.size)
        tokens = choices // per_token
        tile = _Tile(
            expert=expert,
            choices=choices,
            tokens=tokens,
            x=pin_to_loop(x, first).at[tokens].get(mode="fill", fill_value=0),
            shares=shares.ravel().at[choices].get(mode="fill", fill_value=0),
            weights=jax.tree.map(lambda stack: pin_to_loop(stack, first)[expert], weights),
        )
        return first + filled.sum(), visit(carry, tile)

    total = jnp.sum(keys < count)
    return lax.while_loop(lambda state: state[0] < total, step, (jnp.int32(0), start))[1]


def _forward(
    x: Array, experts: Array, shares: Array, weights: MLPWeights, size: int, activation: SwiGLU, fp8_activations: bool
) -> tuple[Array, tuple]:
    return tiled_mlp(x, experts, shares, weights, size, activation, fp8_activations), (x, experts, shares, weights)


def _backward(
    size: int, activation: SwiGLU, fp8_activations: bool, saved: tuple, d_out: Array
) -> tuple[Array, None, Array, MLPWeights]:
    """JAX cannot reverse a loop whose length is only known at run time, so this walks the tiles again."""
    x, experts, shares, weights = saved

    def trained(weights: MLPWeights) -> MLPWeights:
        """Quantised weights have no gradient, and so need no room for one."""
        return MLPWeights._make(None if isinstance(weight, QuantizedWeight) else weight for weight in weights)

    def part(x: Array, shares: Array, weights: MLPWeights) -> Array:
        return shares[:, None] * mlp(x, weights, activation, fp8_activations)

    def add(totals: tuple[Array, Array, MLPWeights], tile: _Tile) -> tuple[Array, Array, MLPWeights]:
        _, pull_back = jax.vjp(part, tile.x, tile.shares, tile.weights)
        d_x, d_shares, d_weights = pull_back(d_out.at[tile.tokens].get(mode="fill", fill_value=0))
        places = tile.tokens, tile.choices, jax.tree.map(lambda _: tile.expert, totals[2])
        parts = d_x, d_shares, trained(d_weights)
        return jax.tree.map(lambda total, at, part: total.at[at].add(part, mode="drop"), totals, places, parts)

    inputs = x, shares.ravel(), trained(weights)
    zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, jnp.float32), inputs)
    totals = _fold_tiles(add, zeros, x, experts, shares, weights, size)
    d_x, d_shares, d_weights = jax.tree.map(lambda total, like: total.astype(like.dtype), totals, inputs)
    return d_x, None, d_shares.reshape(experts.shape), d_weights


tiled_mlp.defvjp(_forward, _backward)
