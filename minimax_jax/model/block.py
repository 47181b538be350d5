"""One layer: a mixer, then the experts, each behind a norm and inside a residual."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float32

from convert.config import Mixer, Residual
from minimax_jax.batch import Batch
from minimax_jax.cache import LayerCache
from minimax_jax.model.lightning import LightningAttention
from minimax_jax.model.moe import MoE
from minimax_jax.model.norm import RMSNorm
from minimax_jax.model.softmax import SoftmaxAttention
from minimax_jax.model.weights import Blueprint
from minimax_jax.sharding import device_count, sum_over_devices

Hidden = Float32[Array, "tokens hidden"]


class Block(nnx.Module):
    def __init__(self, blueprint: Blueprint, mixer: Mixer) -> None:
        self.config = config = blueprint.config
        self.dtype = blueprint.dtype
        self.mixer_residual = config.lightning_residual if mixer == "lightning" else config.softmax_residual
        self.input_layernorm = RMSNorm(blueprint / "input_layernorm", config.norm_eps)
        self.self_attn: Any = (LightningAttention if mixer == "lightning" else SoftmaxAttention)(
            blueprint / "self_attn"
        )
        self.post_attention_layernorm = RMSNorm(blueprint / "post_attention_layernorm", config.norm_eps)
        self.block_sparse_moe = MoE(blueprint / "block_sparse_moe")

    def __call__(
        self, x: Hidden, batch: Batch, cache: LayerCache | None, *mixer_args: Array
    ) -> tuple[Hidden, LayerCache | None]:
        h = self.input_layernorm(x)
        mixed, cache = self.self_attn(h, batch, cache, *mixer_args)
        x = self._add(self.mixer_residual, x, h, mixed)

        h = self.post_attention_layernorm(x)
        x = self._add(self.config.mlp_residual, x, h, self.block_sparse_moe(h, batch.positions >= 0))
        return x, cache

    def _add(self, residual: Residual, x: Hidden, h: Hidden, update: Hidden) -> Hidden:
        if device_count() > 1:
            # The parts travel in the model's dtype, which halves the traffic of a 16-bit model.
            update = sum_over_devices(update.astype(self.dtype)).astype(jnp.float32)
        return residual.alpha * (h if self.config.post_norm else x) + residual.beta * update
