"""Projections and the token embedding."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int

from convert.tensors import forms
from minimax_jax.model.collectives import dtype_of_sums, shard_index, sum_over_group
from minimax_jax.model.sharding import Axes, ways
from minimax_jax.model.weights import Blueprint, Frozen
from pallas_kernels.matmul import QuantizedWeight, linear
from pallas_kernels.matmul.quantized import AdaptedWeight, Weight

_FP8 = {"values": forms.WEIGHT, "scales": forms.FP8_SCALE}
_PACKED = {"values": forms.PACKED, "scales": forms.SCALE, "divisor": forms.GLOBAL_SCALE}
_PACKED |= {"zeros": forms.ZERO_POINT, "g_idx": forms.G_IDX}


class Linear(nnx.Module):
    """A matrix stored [out, in], or a stack of them. If its input axis is split, each device gets a partial sum."""

    def __init__(self, blueprint: Blueprint, axes: Axes) -> None:
        self.dtype = blueprint.dtype
        self.kernels = blueprint.kernels
        self.narrow_sums = ways(blueprint.mesh, "heads") > 1 and dtype_of_sums(self.dtype) == self.dtype
        self.fp8_activations = blueprint.fp8_activations and forms.FP8_SCALE in blueprint
        self.axes, self.adapted = axes, False
        if "lora_a" in blueprint:
            self.adapt(blueprint)
        form = _PACKED if forms.PACKED in blueprint else _FP8 if forms.FP8_SCALE in blueprint else {}
        self.quantized = tuple((field, name) for field, name in form.items() if name in blueprint)
        """The variable that holds each field of a `QuantizedWeight`. A plain matrix has none."""
        if form is _PACKED:
            self._declare_packed(blueprint, axes)
        elif form is _FP8:
            self.weight = blueprint.declare("weight", axes, blueprint["weight"].dtype, Frozen)
            scales = blueprint[forms.FP8_SCALE]
            block = forms.fp8_block(blueprint.config, self.weight.shape, scales.shape)
            dtype = jnp.float8_e8m0fnu if scales.dtype == jnp.uint8 else jnp.float32
            self.weight_scale_inv = blueprint.declare_scales(self.weight, block, dtype)
        else:
            self.weight = blueprint.declare("weight", axes, blueprint.dtype, Frozen if self.adapted else nnx.Param)

    def adapt(self, blueprint: Blueprint) -> None:
        self.adapted, axes = True, self.axes
        self.lora_a = blueprint.declare("lora_a", (*axes[:-2], None, axes[-1]), jnp.float32, nnx.LoRAParam)
        self.lora_b = blueprint.declare("lora_b", (*axes[:-1], None), jnp.float32, nnx.LoRAParam)

    def _declare_packed(self, blueprint: Blueprint, axes: Axes) -> None:
        self.weight_packed = values = blueprint.declare(forms.PACKED, axes, blueprint[forms.PACKED].dtype, Frozen)
        if forms.GLOBAL_SCALE in blueprint:
            self.weight_global_scale = blueprint.declare(forms.GLOBAL_SCALE, (*axes[:-2], None), jnp.float32, Frozen)
        if act_order := forms.G_IDX in blueprint:
            self.weight_g_idx = blueprint.declare(forms.G_IDX, (*axes[:-2], axes[-1]), jnp.int32, Frozen)
        for name in filter(blueprint.__contains__, (forms.SCALE, forms.ZERO_POINT)):
            spec = blueprint[name]
            # Scales that are exponents lie in the files as plain bytes.
            dtype = jnp.float8_e8m0fnu if name == forms.SCALE and spec.dtype == jnp.uint8 else spec.dtype
            if act_order:  # Any device's columns may be in any of the groups.
                setattr(self, name, blueprint.declare(name, (*axes[:-1], None), dtype, Frozen))
            else:
                setattr(self, name, blueprint.declare_scales(values, (1, values.shape[-1] // spec.shape[-1]), dtype))

    @property
    def matrix(self) -> Weight:
        return AdaptedWeight(self._base, self.lora_a[...], self.lora_b[...]) if self.adapted else self._base

    @property
    def _base(self) -> Array | QuantizedWeight:
        if self.quantized:
            return QuantizedWeight(**{field: getattr(self, name)[...] for field, name in self.quantized})
        # A weight that is being trained is held in float32.
        return self.weight[...].astype(self.dtype)

    def __call__(self, x: Float[Array, "tokens in"]) -> Float32[Array, "tokens out"]:
        return linear(x.astype(self.dtype), self.matrix, **product_options(self))

    @jax.named_scope("projections")
    def partial_sum(self, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        """The same, but if devices will add it up, then already in the dtype in which it travels."""
        return linear(x.astype(self.dtype), self.matrix, **product_options(self), narrow=self.narrow_sums)


class Projections(nnx.Module):
    """A mixer that multiplies its input by the matrices named in `projections`, which `fuse` may join."""

    projections: tuple[str, ...]

    @jax.named_scope("projections")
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
        return sum_over_group(rows).astype(jnp.float32)
