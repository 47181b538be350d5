"""Projections and the token embedding."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int

from minimax_jax.model.sharding import Axes, shard_index, sum_over_devices
from minimax_jax.model.weights import Blueprint, Frozen
from pallas_kernels.matmul import QuantizedWeight, linear
from pallas_kernels.matmul.quantized import AdaptedWeight, Weight

# Sixteen values share a scale, which is eight of the stored bytes.
NVFP4_BLOCK = (1, 8)


class Linear(nnx.Module):
    """A matrix stored [out, in], or a stack of them. If its input axis is split, each device gets a partial sum."""

    def __init__(self, blueprint: Blueprint, axes: Axes) -> None:
        self.dtype = blueprint.dtype
        self.kernels = blueprint.kernels
        self.sharded = blueprint.mesh.size > 1
        self.format = "nvfp4" if "weight_packed" in blueprint else "fp8" if "weight_scale_inv" in blueprint else "plain"
        self.fp8_activations = blueprint.fp8_activations and self.format == "fp8"
        self.adapted = "lora_a" in blueprint
        if self.adapted:
            self.lora_a = blueprint.declare("lora_a", (*axes[:-2], None, axes[-1]), jnp.float32)
            self.lora_b = blueprint.declare("lora_b", (*axes[:-1], None), jnp.float32)
        if self.format == "nvfp4":
            self.weight_packed = blueprint.declare("weight_packed", axes, jnp.uint8, Frozen)
            self.weight_scale = blueprint.declare_scales(self.weight_packed, NVFP4_BLOCK, jnp.float8_e4m3fn)
            self.weight_global_scale = blueprint.declare("weight_global_scale", (*axes[:-2], None), jnp.float32, Frozen)
        elif self.format == "fp8":
            # MXFP8's scales are exponents, which the files hold as plain bytes.
            scales = jnp.float8_e8m0fnu if blueprint["weight_scale_inv"].dtype == jnp.uint8 else jnp.float32
            self.weight = blueprint.declare("weight", axes, blueprint["weight"].dtype, Frozen)
            self.weight_scale_inv = blueprint.declare_scales(self.weight, blueprint.config.weight_block, scales)
        else:
            self.weight = blueprint.declare("weight", axes, blueprint.dtype, Frozen if self.adapted else nnx.Param)

    @property
    def matrix(self) -> Weight:
        return AdaptedWeight(self._base, self.lora_a[...], self.lora_b[...]) if self.adapted else self._base

    @property
    def _base(self) -> Array | QuantizedWeight:
        if self.format == "nvfp4":
            return QuantizedWeight(self.weight_packed[...], self.weight_scale[...], self.weight_global_scale[...])
        if self.format == "fp8":
            return QuantizedWeight(self.weight[...], self.weight_scale_inv[...])
        # A weight that is being trained is held in float32.
        return self.weight[...].astype(self.dtype)

    def __call__(self, x: Float[Array, "tokens in"]) -> Float32[Array, "tokens out"]:
        return linear(x.astype(self.dtype), self.matrix, **product_options(self))

    def partial_sum(self, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        """The same, but if devices will add it up, then already in the dtype in which it travels."""
        return linear(x.astype(self.dtype), self.matrix, **product_options(self), narrow=self.sharded)


class Projections(nnx.Module):
    """A mixer that multiplies its input by the matrices named in `projections`, which `fuse` may join into one."""

    projections: tuple[str, ...]
    joined_proj: Linear

    def project(self, h: Float[Array, "tokens in"]) -> Float32[Array, "tokens features"]:
        return jnp.concatenate([getattr(self, name)(h) for name in self.projections], axis=1)


def product_options(*matrices: Linear) -> dict[str, Any]:
    """The keywords of an op that multiplies by all of these."""
    return {"kernels": matrices[0].kernels, "fp8_activations": all(each.fp8_activations for each in matrices)}


class Embedding(Linear):
    """One row per token id, split by id. Called as a projection, it gives this device's share of the logits."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint, ("vocab", None))

    def lookup(self, tokens: Int[Array, " tokens"]) -> Float32[Array, "tokens hidden"]:
        table = self.weight[...]
        local = tokens - shard_index("vocab") * table.shape[0]
        rows = table.at[local].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return sum_over_devices(rows).astype(jnp.float32)
