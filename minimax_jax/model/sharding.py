"""The device mesh, and the one table that maps a model's logical axes onto it.

Query heads are split over all devices, but KV heads and experts may each be too few for that. So the mesh has an axis
that splits both of them, one for each alone, and one for neither; most have size 1. A KV head that several devices need
is then truly replicated: every weight keeps its checkpoint's shape, and its gradient is summed over the copies.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from convert.config.model import ModelConfig
from minimax_jax.errors import InputError

MESH_AXES = ("kv_and_expert", "kv", "expert", "rest")

LOGICAL_AXES = {
    "heads": MESH_AXES,
    "vocab": MESH_AXES,
    "mlp_width": MESH_AXES,
    "kv_heads": ("kv_and_expert", "kv"),
    "experts": ("kv_and_expert", "expert"),
    "expert_width": ("kv", "rest"),
}

REPLICATED = PartitionSpec()

AnyMesh = Mesh | AbstractMesh
"""An abstract mesh has no devices, and is enough to size a model."""

Axes = tuple[str | None, ...]
"""The logical axis of each dimension of an array, or None where it is whole on every device."""


def partition(axes: Axes) -> PartitionSpec:
    return PartitionSpec(*(axis and LOGICAL_AXES[axis] for axis in axes))


def sharding(mesh: AnyMesh, axes: Axes = ()) -> NamedSharding:
    return NamedSharding(mesh, partition(axes))


def shard_index(axis: str) -> Int[Array, ""]:
    """Inside `shard_map`: which part of a logical axis this device holds."""
    return lax.axis_index(LOGICAL_AXES[axis])


def device_count() -> int:
    """Inside `shard_map`: the number of devices that share the model."""
    return lax.axis_size(MESH_AXES)


def sum_over_devices(x: Array) -> Array:
    """Inside `shard_map`: add up every device's part of a result."""
    return lax.psum(x, MESH_AXES) if device_count() > 1 else x


def dtype_of_sums(dtype: DTypeLike) -> jnp.dtype:
    """That in which a sublayer's parts travel. bfloat16 halves the traffic, but M2.7's would overflow float16."""
    return jnp.dtype(dtype if dtype == jnp.bfloat16 else jnp.float32)


def make_mesh(
    config: ModelConfig,
    tensor_parallel_size: int | None = None,
    expert_parallel_size: int | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Mesh:
    """Lay the model over the first `tensor_parallel_size` devices. Sizes left out are as large as the model allows."""
    devices = jax.devices() if devices is None else devices
    size = tensor_parallel_size or max(workable_sizes(config, expert_parallel_size, len(devices)), default=len(devices))
    if size > len(devices):
        raise InputError(
            f"tensor_parallel_size is {size}, but JAX sees only {len(devices)} {devices[0].platform} device(s). "
            f"Lower it, or on a CPU set JAX_NUM_CPU_DEVICES={size}."
        )
    shape = mesh_shape(config, size, expert_parallel_size, len(devices))
    return Mesh(np.array(devices[:size]).reshape(shape), MESH_AXES)


def workable_sizes(config: ModelConfig, expert_parallel_size: int | None, most: int) -> list[int]:
    """The numbers of devices, up to `most`, that divide the model."""
    sizes = range(1, most + 1)
    return [size for size in sizes if not _obstacle(config, size, _expert_ways(config, size, expert_parallel_size))]


def mesh_shape(config: ModelConfig, size: int, expert_parallel_size: int | None, most: int) -> tuple[int, ...]:
    """The sizes of `MESH_AXES` for `size` devices. A refusal lists the sizes up to `most` that would do."""
    experts = _expert_ways(config, size, expert_parallel_size)
    if obstacle := _obstacle(config, size, experts):
        workable = workable_sizes(config, expert_parallel_size, most)
        remedy = (
            f"tensor_parallel_size can be {', '.join(map(str, workable))}"
            if workable
            else "leave expert_parallel_size out"
        )
        raise InputError(
            f"tensor_parallel_size={size} with expert_parallel_size={experts} does not divide this model: {obstacle}. "
            f"Here, {remedy}."
        )
    kv = min(size, config.num_kv_heads)
    both = math.gcd(kv, experts)
    return both, kv // both, experts // both, size * both // (kv * experts)


def _expert_ways(config: ModelConfig, size: int, expert_parallel_size: int | None) -> int:
    return expert_parallel_size or math.gcd(size, config.num_experts)


def _obstacle(config: ModelConfig, size: int, experts: int) -> str | None:
    if size % experts:
        return f"{size} devices do not form {experts} equal groups"
    for count, what, ways in [
        (config.num_heads, "attention heads", size),
        (config.vocab_size, "vocabulary rows", size),
        (config.dense_width, "dense MLP channels", size),
        (config.shared_width, "shared expert channels", size),
        (config.num_experts, "experts", experts),
        (config.expert_width, "channels an expert", size // experts),
    ]:
        if count % ways:
            return f"its {count} {what} do not split {ways} ways"
    if config.num_kv_heads % size and size % config.num_kv_heads:
        return f"its {config.num_kv_heads} KV heads neither split over {size} devices nor repeat evenly on them"
    return None


def ways(mesh: AnyMesh, axis: str) -> int:
    """The number of parts into which the mesh splits a logical axis."""
    return math.prod(mesh.shape[name] for name in LOGICAL_AXES[axis])
