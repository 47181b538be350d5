"""Living beside a caller's mesh. A model has its own on the same devices, since it needs more axes."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
from jax.sharding import AbstractMesh, Mesh

from convert.config.model import ModelConfig
from minimax_jax.errors import InputError
from minimax_jax.model.sharding import DATA_AXIS, MESH_AXES, make_mesh, sharding

Function = TypeVar("Function", bound=Callable[..., Any])

_DATA_NAMES = (DATA_AXIS, "batch", "dp", "fsdp", "replica")


def mesh_like(config: ModelConfig, given: Mesh, expert_parallel_size: int | None) -> Mesh:
    """On its devices, in their order. Its data axis counts the groups, and the others make one."""
    if not isinstance(given, Mesh):
        raise InputError(f"mesh must be a jax.sharding.Mesh, not {type(given).__name__}.")
    names = [name for name, size in given.shape.items() if size > 1]
    data = [name for name in names if name in _DATA_NAMES]
    if names[: len(data)] != data:
        raise InputError(f"The mesh's axes are {given.axis_names}, but {data[-1]!r} must come before the model's.")
    groups = math.prod(given.shape[name] for name in data)
    return make_mesh(config, given.size // groups, expert_parallel_size, list(given.devices.flat), groups)


@contextlib.contextmanager
def own_mesh() -> Iterator[None]:
    """Set aside any mesh that the caller has made current. Arrays and `shard_map` here all name the model's."""
    current = jax.sharding.get_abstract_mesh()
    foreign = not current.empty and current.axis_names != MESH_AXES
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())) if foreign else contextlib.nullcontext():
        yield


def on_own_mesh(function: Function) -> Function:
    """The same around a function of a model, whose other arguments may have a mesh of explicit axes in their types."""

    @functools.wraps(function)
    def moved(model: Any, *arguments: Any, **options: Any) -> Any:
        def move(x: Any) -> Any:
            if not isinstance(x, jax.Array) or not jax.typeof(x).sharding.mesh.explicit_axes:
                return x
            return _replicated(x, model.mesh)

        if jax.sharding.get_abstract_mesh().explicit_axes:
            raise InputError("The current mesh has explicit axes. Make it with AxisType.Auto, or do not set it.")
        with own_mesh():
            return function(model, *map(move, arguments), **{name: move(x) for name, x in options.items()})

    return cast(Function, moved)


@functools.partial(jax.jit, static_argnums=1)
def _replicated(x: jax.Array, mesh: Mesh) -> jax.Array:
    return jax.lax.with_sharding_constraint(jax.sharding.reshard(x, sharding(mesh)), sharding(mesh))
