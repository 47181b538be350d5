"""One product for all of a mixer's input projections, which an engine has in place of the checkpoint's several.

Each device joins its own slices, so the joined matrix is split over all devices whatever its parts were split over.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from minimax_jax.model.layers.linear import Linear, Projections
from minimax_jax.model.sharding import Axes, partition, sharding

Module = TypeVar("Module", bound=nnx.Module)

_JOINED: Axes = ("heads", None)


def fused(module: Module) -> Module:
    """A copy, real or described, which shares the weights that are not joined."""
    twin = jax.tree.map(lambda array: array, module)
    fuse(twin)
    return twin


def fuse(module: nnx.Module) -> None:
    """In place. Matrices that have an adapter, or that differ in format, stay apart."""
    for _, mixer in list(nnx.iter_modules(module)):
        if isinstance(mixer, Projections) and len(mixer.projections) > 1:
            parts = [getattr(mixer, name) for name in mixer.projections]
            if len(set(map(_format, parts))) == 1 and not parts[0].adapted and parts[0].format != "nvfp4":
                for name in mixer.projections:
                    delattr(mixer, name)
                mixer.joined_proj, mixer.projections = _join(parts), ("joined_proj",)


def _format(part: Linear) -> tuple[Any, ...]:
    if part.format != "fp8":
        return part.format, part.adapted
    values, scales = part.weight, part.weight_scale_inv
    return part.format, part.adapted, scales.dtype, values.shape[0] // scales.shape[0], scales.shape[1]


def _join(parts: list[Linear]) -> Linear:
    joined = jax.tree.map(lambda array: array, parts[0])
    for name in ("weight", "weight_scale_inv")[: 1 + (joined.format == "fp8")]:
        variables = [getattr(part, name) for part in parts]
        arrays = [variable.get_value() for variable in variables]
        mesh = arrays[0].sharding.mesh
        if isinstance(arrays[0], jax.ShapeDtypeStruct):
            rows = mesh.size * sum(array.sharding.shard_shape(array.shape)[0] for array in arrays)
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
