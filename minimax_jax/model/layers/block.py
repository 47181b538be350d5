"""One layer: a mixer, then an MLP or the experts, each behind a norm and inside a residual."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float32

from convert.config.model import Mixer, Residual
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import LayerCache
from minimax_jax.model.collectives import dtype_of_sums, group_size, sum_over_group
from minimax_jax.model.layers.lightning import LightningAttention
from minimax_jax.model.layers.mlp import MLP
from minimax_jax.model.layers.moe import MoE
from minimax_jax.model.layers.norm import RMSNorm
from minimax_jax.model.layers.softmax import SoftmaxAttention, SparseAttention
from minimax_jax.model.weights import Blueprint
from pallas_kernels.common.launches import computed_once

MIXERS: dict[Mixer, Any] = {"lightning": LightningAttention, "softmax": SoftmaxAttention, "sparse": SparseAttention}


class Block(nnx.Module):
    def __init__(self, blueprint: Blueprint, index: int) -> None:
        self.config = config = blueprint.config
        self.dtype = blueprint.dtype
        mixer, dense = config.mixers[index], index in config.dense_layers
        self.mixer_residual = config.lightning_residual if mixer == "lightning" else config.softmax_residual
        self.input_layernorm = RMSNorm(blueprint / "input_layernorm")
        self.self_attn = MIXERS[mixer](blueprint / "self_attn")
        self.post_attention_layernorm = RMSNorm(blueprint / "post_attention_layernorm")
        self.mlp = MLP(blueprint / "mlp", config.dense_width) if dense else None
        if not dense:
            self.block_sparse_moe = MoE(blueprint / "block_sparse_moe")

    def __call__(
        self, x: Hidden, batch: Batch, cache: LayerCache | None, *mixer_args: Array
    ) -> tuple[Hidden, LayerCache | None]:
        x, cache = self._mix(x, batch, cache, *mixer_args)
        return self._feed(x, batch), cache

    def with_imbalance(self, x: Hidden, batch: Batch, *mixer_args: Array) -> tuple[Hidden, Float32[Array, ""] | None]:
        """For training: the output with no cache, and the load-balancing loss if this layer routes."""
        x, _ = self._mix(x, batch, None, *mixer_args)
        if self.mlp is not None or self.config.num_experts == 1:
            return self._feed(x, batch), None
        imbalance = self.block_sparse_moe.imbalance(self.post_attention_layernorm(x), batch.wanted)
        return self._feed(x, batch), imbalance

    def with_choices(
        self, x: Hidden, batch: Batch, cache: LayerCache | None, *mixer_args: Array
    ) -> tuple[Hidden, LayerCache | None, Array | None, Array | None]:
        """Also the experts that its tokens use and, with no cache, their blocks. XLA does no work twice for it."""
        sparse = cache is None and isinstance(self.self_attn, SparseAttention)
        blocks = self.self_attn.chosen_blocks(self.input_layernorm(x), batch) if sparse else None
        x, cache = self._mix(x, batch, cache, *mixer_args)
        h = computed_once(self.post_attention_layernorm(x))
        experts = None if self.mlp else self.block_sparse_moe.route(h, batch.wanted, batch.routed_experts)[0]
        return self._feed(x, batch, h), cache, experts, blocks

    @jax.named_scope("mixer")
    def _mix(
        self, x: Hidden, batch: Batch, cache: LayerCache | None, *mixer_args: Array
    ) -> tuple[Hidden, LayerCache | None]:
        h = self.input_layernorm(x)
        mixed, cache = self.self_attn(h, batch, cache, *mixer_args)
        return self._add(self.mixer_residual, x, h, mixed), cache

    @jax.named_scope("mlp")
    def _feed(self, x: Hidden, batch: Batch, h: Hidden | None = None) -> Hidden:
        h = computed_once(self.post_attention_layernorm(x)) if h is None else h
        update = self.block_sparse_moe(h, batch.wanted, batch.routed_experts) if self.mlp is None else self.mlp(h)
        return self._add(self.config.mlp_residual, x, h, update)

    def _add(self, residual: Residual, x: Hidden, h: Hidden, update: Hidden) -> Hidden:
        if group_size() > 1:
            update = sum_over_group(update.astype(dtype_of_sums(self.dtype))).astype(jnp.float32)
        return residual.alpha * (h if self.config.post_norm else x) + residual.beta * update
