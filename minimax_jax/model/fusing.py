"""One product for all of a mixer's input projections, which an engine has in place of the checkpoint's several.

Each device joins its own slices, so the joined matrix is split over a whole group whatever its parts were split over.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from minimax_jax.model.layers.linear import Linear, Projections
from minimax_jax.model.sharding import Axes, partition, sharding, ways

Module = TypeVar("Module", bound=nnx.Module)

_JOINED: Axes = ("heads", None)


def fused(module: Module) -> Module:
    """A copy, real or described, which shares the weights that are not joined."""
    twin = jax.tree.map(lambda array: array, module)
    fuse(twin)
    return twin


def fuse(module: nnx.Module) -> None:
    """In place. Each run of matrices in one format is joined, so a plain indexer stays apart from quantized heads."""
    for _, mixer in list(nnx.iter_modules(module)):
        if isinstance(mixer, Projections):
            runs = itertools.groupby(mixer.projections, key=lambda name: _format(getattr(mixer, name)) or name)
            mixer.projections = tuple(_join_in(mixer, names) for names in [list(run) for _, run in runs])


def _format(part: Linear) -> tuple[Any, ...] | None:
    """None for a matrix that cannot be joined: it has an adapter, or something that holds for all its rows."""
    if part.adapted or {"divisor", "g_idx"} & dict(part.quantized).keys():
        return None
    values, *rest = tensors = [getattr(part, name) for name in _tensors(part)]
    return *(each.dtype for each in tensors), *((values.shape[0] // each.shape[0], each.shape[1]) for each in rest)


def _tensors(part: Linear) -> list[str]:
    return [name for _, name in part.quantized] or ["weight"]


def _join_in(mixer: Projections, names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    setattr(mixer, joined := f"joined_{names[0]}", _join([getattr(mixer, name) for name in names]))
    for name in names:
        delattr(mixer, name)
    return joined


def _join(parts: list[Linear]) -> Linear:
    joined = jax.tree.map(lambda array: array, parts[0])
    for name in _tensors(joined):
        variables = [getattr(part, name) for part in parts]
        arrays = [variable.get_value() for variable in variables]
        mesh = arrays[0].sharding.mesh
        if isinstance(arrays[0], jax.ShapeDtypeStruct):
            rows = ways(mesh, "heads") * sum(array.sharding.shard_shape(array.shape)[0] for array in arrays)
            value = arrays[0].update(shape=(rows, arrays[0].shape[1]), sharding=sharding(mesh, _JOINED))
        else:
            value = _concatenation(mesh, tuple(variable.axes for variable in variables))(*arrays)
        setattr(joined, name, type(variables[0])(value, axes=_JOINED))
    return joined


@functools.cache
def _concatenation(mesh: jax.sharding.Mesh, axes: tuple[Axes, ...]) -> Callable[..., Array]:
    def concatenate(*arrays: Array) -> Array:
        """As bits, since a CPU would otherwise widen them and round them back."""
        bits = [lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}") for array in arrays]
        return lax.bitcast_convert_type(jnp.concatenate(bits), arrays[0].dtype)

    specs: dict[str, Any] = {"in_specs": tuple(map(partition, axes)), "out_specs": partition(_JOINED)}
    return jax.jit(
        jax.shard_map(concatenate, mesh=mesh, check_vma=False, **specs), out_shardings=sharding(mesh, _JOINED)
    )
