"""The device mesh, and the one table that maps a model's logical axes onto it.

The first axis counts the groups, each of which has its own sequences and a copy of the attention. Query heads are split
over a whole group, but KV heads and experts may each be too few for that. So a group has an axis that splits both of
them, one for each alone, and one for neither; most have size 1. A KV head that several devices need is then truly
replicated: it keeps its checkpoint's shape, and its gradient is summed over the copies.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Shaped

from convert.config.model import ModelConfig
from minimax_jax.errors import InputError

DATA_AXIS, GROUP_AXES = "data", ("kv_and_expert", "kv", "expert", "rest")
MESH_AXES = (DATA_AXIS, *GROUP_AXES)

LOGICAL_AXES = {
    "batch": (DATA_AXIS,),
    "heads": GROUP_AXES,
    "vocab": GROUP_AXES,
    "mlp_width": GROUP_AXES,
    "global_mlp_width": MESH_AXES,
    "kv_heads": ("kv_and_expert", "kv"),
    "experts": (DATA_AXIS, "kv_and_expert", "expert"),
    "expert_width": ("kv", "rest"),
}


REPLICATED = PartitionSpec()

AnyMesh = Mesh | AbstractMesh
"""An abstract mesh has no devices, and is enough to size a model."""

Axes = tuple[str | None, ...]
"""The logical axis of each dimension of an array, or None where it is whole on every device."""


def partition(axes: Axes) -> PartitionSpec:
    return PartitionSpec(*(axis and LOGICAL_AXES[axis] for axis in axes))


BY_GROUP = partition(("batch",))
"""For tokens, rows, slots and pages: each group's lie end to end. An index among them counts from its group's first."""


def sharding(mesh: AnyMesh, axes: Axes = ()) -> NamedSharding:
    return NamedSharding(mesh, partition(axes))


def ways(mesh: AnyMesh, axis: str) -> int:
    """The number of parts into which the mesh splits a logical axis."""
    return math.prod(mesh.shape[name] for name in LOGICAL_AXES[axis])


def parallel_sizes(mesh: AnyMesh) -> dict[str, Any]:
    """The options that give this mesh."""
    axes = {"data": "batch", "tensor": "heads", "expert": "experts"}
    return {f"{kind}_parallel_size": ways(mesh, axis) for kind, axis in axes.items()}


def by_group(
    mesh: AnyMesh, function: Callable[..., Any], in_specs: Any = BY_GROUP, out_specs: Any = BY_GROUP
) -> Callable[..., Any]:
    """Run a function that was written for one group on each group's part of the arguments."""
    if ways(mesh, "batch") == 1:
        return function

    @functools.wraps(function)
    def mapped(*arguments: Any) -> Any:
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(*arguments)

    return mapped


def pad_to_groups(mesh: AnyMesh, x: Shaped[ArrayLike, "rows *rest"]) -> Shaped[Array, "padded *rest"]:
    """With the last row repeated, until every group can have as many."""
    x = jnp.asarray(x)
    missing = -len(x) % ways(mesh, "batch")
    return jnp.concatenate([x, x[-1:].repeat(missing, axis=0)]) if missing else x


def make_mesh(
    config: ModelConfig,
    tensor_parallel_size: int | None = None,
    expert_parallel_size: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    data_parallel_size: int = 1,
) -> Mesh:
    """Lay the model over the first devices, a group on neighbours. Sizes left out are as large as the model allows."""
    devices, groups = jax.devices() if devices is None else devices, data_parallel_size
    most = max(len(devices) // groups, 1)
    size = tensor_parallel_size or max(workable_sizes(config, expert_parallel_size, most, groups), default=most)
    if (needed := groups * size) > len(devices):
        asked = "tensor_parallel_size" + " times data_parallel_size" * (groups > 1)
        raise InputError(
            f"{asked} is {needed}, but JAX sees only {len(devices)} {devices[0].platform} device(s). "
            f"Lower it, or on a CPU set JAX_NUM_CPU_DEVICES={needed}."
        )
    shape = mesh_shape(config, size, expert_parallel_size, most, groups)
    return Mesh(np.array(devices[:needed]).reshape(shape), MESH_AXES)


def workable_sizes(config: ModelConfig, expert_parallel_size: int | None, most: int, groups: int = 1) -> list[int]:
    """The numbers of devices in a group, up to `most`, that divide the model."""
    return [
        size
        for size in range(1, most + 1)
        if not _obstacle(config, size, groups, expert_parallel_size or _expert_ways(config, size, groups))
    ]


def mesh_shape(
    config: ModelConfig, size: int, expert_parallel_size: int | None, most: int, groups: int = 1
) -> tuple[int, ...]:
    """The sizes of `MESH_AXES` for groups of `size` devices. A refusal lists the sizes up to `most` that would do."""
    experts = expert_parallel_size or _expert_ways(config, size, groups)
    if obstacle := _obstacle(config, size, groups, experts):
        workable = workable_sizes(config, expert_parallel_size, most, groups)
        remedy = (
            f"tensor_parallel_size can be {', '.join(map(str, workable))}"
            if workable
            else "leave expert_parallel_size out"
        )
        raise InputError(
            f"tensor_parallel_size={size} with expert_parallel_size={experts} does not divide this model: {obstacle}. "
            f"Here, {remedy}. With data_parallel_size, any number of groups can have that size."
        )
    kv, experts = min(size, config.num_kv_heads), experts // groups
    both = math.gcd(kv, experts)
    return groups, both, kv // both, experts // both, size * both // (kv * experts)


def _expert_ways(config: ModelConfig, size: int, groups: int) -> int:
    """The groups always share the experts out, evenly or not. Within one they are split as far as is even."""
    return groups * math.gcd(size, config.num_experts // math.gcd(config.num_experts, groups))


def _obstacle(config: ModelConfig, size: int, groups: int, experts: int) -> str | None:
    if experts % groups:
        return f"expert_parallel_size must be a multiple of data_parallel_size, which is {groups}"
    if size * groups % experts:
        return f"{size * groups} devices do not form {experts} equal parts"
    for count, what, parts in [
        (config.num_heads, "attention heads", size),
        (config.vocab_size, "vocabulary rows", size),
        (config.dense_width, "dense MLP channels", size),
        (config.shared_width, "shared expert channels", size),
        (config.num_experts, "experts", experts // groups),
        (config.expert_width, "channels an expert", size * groups // experts),
    ]:
        if count % parts:
            return f"its {count} {what} do not split {parts} ways"
    if config.num_kv_heads % size and size % config.num_kv_heads:
        return f"its {config.num_kv_heads} KV heads neither split over {size} devices nor repeat evenly on them"
    return None
