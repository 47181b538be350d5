"""Projections and the token embedding."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int

from minimax_jax.model.weights import Blueprint, Frozen
from minimax_jax.sharding import Axes, shard_index, sum_over_devices
from pallas_kernels.matmul.dense import matmul
from pallas_kernels.matmul.quantized import QuantizedWeight, Weight


class Linear(nnx.Module):
    """A matrix stored [out, in], or a stack of them. If its input axis is split, each device gets a partial sum."""

    def __init__(self, blueprint: Blueprint, axes: Axes) -> None:
        self.dtype = blueprint.dtype
        self.quantized = "weight_scale_inv" in blueprint
        if self.quantized:
            self.weight = blueprint.declare("weight", axes, blueprint["weight"].dtype, Frozen)
            self.weight_scale_inv = blueprint.declare_scales("weight", axes)
        else:
            self.weight = blueprint.declare("weight", axes, blueprint.dtype)

    @property
    def matrix(self) -> Weight:
        return QuantizedWeight(self.weight[...], self.weight_scale_inv[...]) if self.quantized else self.weight[...]

    def __call__(self, x: Float[Array, "tokens in"]) -> Float32[Array, "tokens out"]:
        return matmul(x.astype(self.dtype), self.matrix)


class Embedding(Linear):
    """One row per token id, split by id. Called as a projection, it gives this device's share of the logits."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint, ("vocab", None))

    def lookup(self, tokens: Int[Array, " tokens"]) -> Float32[Array, "tokens hidden"]:
        table = self.weight[...]
        local = tokens - shard_index("vocab") * table.shape[0]
        rows = table.at[local].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return sum_over_devices(rows).astype(jnp.float32)
