"""What devices send each other, inside `shard_map`. Only `gather_tokens` and `scatter_tokens` leave a group."""

import math

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from minimax_jax.model.sharding import DATA_AXIS, GROUP_AXES, LOGICAL_AXES, MESH_AXES


def shard_index(axis: str) -> Int[Array, ""]:
    """Which part of a logical axis this device holds."""
    return lax.axis_index(LOGICAL_AXES[axis])


def group_size() -> int:
    return lax.axis_size(GROUP_AXES)


def sum_over_group(x: Array) -> Array:
    """Add up each device's part of a result."""
    return lax.psum(x, GROUP_AXES) if group_size() > 1 else x


def dtype_of_sums(dtype: DTypeLike) -> jnp.dtype:
    """That in which a sublayer's parts travel. bfloat16 halves the traffic, but M2.7's would overflow float16."""
    return jnp.dtype(dtype if dtype == jnp.bfloat16 else jnp.float32)


def gather_tokens(x: Shaped[Array, "tokens *rest"]) -> Shaped[Array, "groups*tokens *rest"]:
    """Every group's rows. A group's devices all have its own, so each sends a share, and none leaves a host twice."""
    gathered = lax.all_gather(_shares(x.reshape(1, -1))[shard_index("heads")], MESH_AXES)
    return gathered.reshape(lax.axis_size(DATA_AXIS), -1)[:, : x.size].reshape(-1, *x.shape[1:])


def scatter_tokens(x: Float[Array, "groups*tokens hidden"], dtype: DTypeLike) -> Float[Array, "tokens hidden"]:
    """From each device's part of every group's rows to its part of its own group's, which `sum_over_group` completes.

    That part is one share of the true sum, among zeros.
    """
    groups = lax.axis_size(DATA_AXIS)
    share = lax.psum_scatter(_shares(x.astype(dtype_of_sums(dtype)).reshape(groups, -1)), MESH_AXES, tiled=True)
    shape, own = (len(x) // groups, x.shape[1]), jnp.arange(group_size())[:, None] == shard_index("heads")
    return jnp.where(own, share, 0).ravel()[: math.prod(shape)].reshape(shape).astype(x.dtype)


def _shares(x: Shaped[Array, "groups values"]) -> Shaped[Array, "groups*group_size share"]:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % group_size()))).reshape(len(x) * group_size(), -1)
