"""The grouped product in plain XLA: a loop over the tiles in use, so its cost does not depend on the number of groups.

`lax.ragged_dot` is no substitute, since it multiplies every row by every group and masks the result.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.compat import pin_to_loop
from pallas_kernels.matmul.dense import einsum, matmul
from pallas_kernels.matmul.quantized import QuantizedWeight, Weight, widen


@jax.custom_vjp
def grouped_matmul(
    x: Float[Array, "tiles tile_size in"], weights: Weight, groups: Int[Array, " tiles"]
) -> Float32[Array, "tiles tile_size out"]:
    """`x[i] @ weights[groups[i]].T` for weights stored [groups, out, in], and zeros for the unused tiles at the end."""
    return _map_tiles(matmul, x, weights, groups, width=weights.shape[1])


def _map_tiles(
    product: Callable[[Array, Weight], Array], x: Array, weights: Weight, groups: Array, width: int
) -> Float32[Array, "tiles tile_size width"]:
    def step(tile: Array, out: Array) -> Array:
        weight = jax.tree.map(lambda stacked: pin_to_loop(stacked, tile)[groups[tile]], weights)
        return lax.dynamic_update_index_in_dim(out, product(pin_to_loop(x, tile)[tile], weight), tile, 0)

    return lax.fori_loop(0, jnp.sum(groups >= 0), step, jnp.zeros((*x.shape[:2], width), jnp.float32))


def _forward(x: Array, weights: Weight, groups: Array) -> tuple[Array, tuple[Array, Weight, Array]]:
    return grouped_matmul(x, weights, groups), (x, weights, groups)


def _backward(saved: tuple[Array, Weight, Array], d_out: Array) -> tuple[Array, Array | None, None]:
    """Written out because JAX cannot reverse a loop whose length is only known at run time."""
    x, weights, groups = saved
    d_out = d_out.astype(x.dtype)

    def transposed(d_tile: Array, weight: Weight) -> Array:
        return einsum("mn,nk->mk", d_tile, widen(weight, x.dtype))

    def accumulate(tile: Array, total: Array) -> Array:
        return total.at[groups[tile]].add(einsum("mn,mk->nk", d_out[tile], x[tile]))

    d_x = _map_tiles(transposed, d_out, weights, groups, width=x.shape[-1]).astype(x.dtype)
    if isinstance(weights, QuantizedWeight):
        return d_x, None, None
    d_weights = lax.fori_loop(0, jnp.sum(groups >= 0), accumulate, jnp.zeros(weights.shape, jnp.float32))
    return d_x, d_weights.astype(weights.dtype), None


grouped_matmul.defvjp(_forward, _backward)
