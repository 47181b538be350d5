"""How modules declare their weights: by name and logical axes, with no values until the loader brings them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from convert.config import ModelConfig
from convert.tensors import TensorSpec
from minimax_jax.sharding import Axes, sharding
from pallas_kernels.dispatch import Choice


class Frozen(nnx.Variable):
    """A weight that gradients do not train: quantised values, their scales, and the router's bias."""


@dataclass(frozen=True)
class Blueprint:
    """What modules are built from. `blueprint / "name"` is the blueprint of a submodule."""

    config: ModelConfig
    tensors: Mapping[str, TensorSpec]
    mesh: Mesh
    dtype: jnp.dtype
    kernels: Choice
    prefix: str = ""

    def __truediv__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def __getitem__(self, name: str) -> TensorSpec:
        return self.tensors[self.prefix + name]

    def declare(self, name: str, axes: Axes, dtype: DTypeLike, kind: type[nnx.Variable] = nnx.Param) -> nnx.Variable:
        return self._variable(kind, self[name].shape, dtype, axes)

    def declare_scales(self, weight: str, axes: Axes) -> nnx.Variable:
        """The scales of a quantised weight, with blocks made finer wherever a device's slice would cut one."""
        assert self.config.weight_block is not None
        shape = self[weight].shape
        local = sharding(self.mesh, axes).shard_shape(shape)
        blocks = (*(1 for _ in shape[:-2]), *self.config.weight_block)
        counts = tuple(size // math.gcd(block, part) for size, block, part in zip(shape, blocks, local, strict=True))
        return self._variable(Frozen, counts, jnp.float32, axes)

    def _variable(self, kind: type[nnx.Variable], shape: tuple[int, ...], dtype: DTypeLike, axes: Axes) -> nnx.Variable:
        return kind(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(self.mesh, axes)), axes=axes)


def named_weights(module: nnx.Module) -> dict[str, Any]:
    """Every variable of a module by its name in the checkpoint, in the order of the module's pytree leaves."""
    found = jax.tree.leaves_with_path(module, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {jax.tree_util.keystr(path, simple=True, separator="."): variable for path, variable in found}
