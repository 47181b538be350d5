"""How modules declare their weights: by name and logical axes, with no values until the loader brings them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from convert.config.model import ModelConfig
from convert.tensors.specs import TensorSpec
from minimax_jax.errors import InputError
from minimax_jax.model.sharding import Axes, partition, sharding, ways
from pallas_kernels.dispatch import Kernels

CAPTURES = "__captures__"


class Frozen(nnx.Variable):
    """A weight that gradients do not train: quantized values, their scales, and the router's bias."""


class Scales(Frozen):
    """Block scales, in which each stored scale is repeated `repeats` times along the rows and the columns."""


@dataclass(frozen=True)
class Blueprint:
    """What modules are built from. `blueprint / "name"` is the blueprint of a submodule."""

    config: ModelConfig
    tensors: Mapping[str, TensorSpec]
    mesh: Mesh
    dtype: jnp.dtype
    kernels: Kernels = "auto"
    fp8_activations: bool = False
    prefix: str = ""

    def __truediv__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def __getitem__(self, name: str) -> TensorSpec:
        return self.tensors[self.prefix + name]

    def declare(self, name: str, axes: Axes, dtype: DTypeLike, kind: type[nnx.Variable] = nnx.Param) -> nnx.Variable:
        shape = self[name].shape
        if axes[:1] == (
            "experts",
        ):  # Where they do not divide evenly, the last devices get some that are never chosen.
            shape = (shape[0] + -shape[0] % ways(self.mesh, "experts"), *shape[1:])
        for size, axis in zip(shape, axes, strict=True):
            if axis and size % (parts := ways(self.mesh, axis)):
                raise InputError(
                    f"{self.prefix}{name} is stored as {list(shape)}, which does not split {parts} ways. "
                    "Choose another tensor_parallel_size or expert_parallel_size."
                )
        return kind(self._describe(shape, dtype, axes), axes=axes, declared_dtype=jnp.dtype(dtype))

    def declare_scales(self, values: nnx.Variable, block: tuple[int, int], dtype: DTypeLike) -> Scales:
        """The scales of quantized values, with blocks made finer wherever a device's slice would cut one."""
        shape, axes = values.shape, values.axes
        local = sharding(self.mesh, axes).shard_shape(shape)
        fine = tuple(map(math.gcd, block, local[-2:]))
        counts = (*shape[:-2], shape[-2] // fine[0], shape[-1] // fine[1])
        return Scales(
            self._describe(counts, dtype, axes),
            axes=axes,
            declared_dtype=jnp.dtype(dtype),
            repeats=(block[0] // fine[0], block[1] // fine[1]),
        )

    def _describe(self, shape: tuple[int, ...], dtype: DTypeLike, axes: Axes) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(self.mesh, axes))


def named_weights(module: Any) -> dict[str, Any]:
    """Every variable of a module by its name in the checkpoint, in the order of the module's pytree leaves."""
    found = jax.tree.leaves_with_path(module, is_leaf=lambda node: isinstance(node, nnx.Variable))
    named = {jax.tree_util.keystr(path, simple=True, separator="."): variable for path, variable in found}
    named = {name: variable for name, variable in named.items() if CAPTURES not in name}
    if bare := next((name for name, variable in named.items() if not hasattr(variable, "axes")), None):
        raise InputError(f"{bare} was replaced, and has lost its sharding. Assign to it, as in weight[...] = values.")
    return named


def check_alike(given: Mapping[str, Any], wanted: Mapping[str, Any], other: str) -> None:
    """Two models' weights must have the same names and shapes, but for spare experts."""
    for name in sorted(given.keys() ^ wanted.keys()):
        raise InputError(f"The model {'has' if name in given else 'lacks'} {name}, unlike {other}.")
    for name, variable in wanted.items():
        stacked = variable.axes[:1] == ("experts",)
        if given[name].shape[stacked:] != variable.shape[stacked:]:
            raise InputError(f"{name} is {list(given[name].shape)}, but {other} has {list(variable.shape)}.")


def per_device(
    modules: Any, mesh: Mesh, function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any
) -> Callable[..., Any]:
    """Turn `function(local_modules, *local_args)` into a function of the global `args`."""
    weights, structure = jax.tree.flatten(modules)
    axes = {id(variable): variable.axes for variable in named_weights(modules).values()}
    # The other variables are what `nnx.capture` hangs on each module, which have any number of leaves.
    variables = jax.tree.leaves(modules, is_leaf=lambda node: isinstance(node, nnx.Variable))
    specs = [partition(axes.get(id(each), ())) for each in variables for _ in jax.tree.leaves(each)]
    mapped = jax.shard_map(
        lambda weights, *args: function(jax.tree.unflatten(structure, weights), *args),
        mesh=mesh,
        in_specs=(specs, *in_specs),
        out_specs=out_specs,
        check_vma=False,
    )
    return lambda *args: mapped(weights, *args)


def taking_flat_weights(structure: Any, function: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
    """`function`, with the leaves of its first argument in that one's place. A deep module is slow to flatten."""

    def program(weights: list[jax.Array], *args: Any, **options: Any) -> Any:
        return function(jax.tree.unflatten(structure, weights), *args, **options, **fixed)

    program.__name__ = function.__name__
    return program
