"""DSpark: one pass over a block of noise tokens drafts them all, and a Markov head makes each follow from the last.

Every layer attends to the block, and to keys and values of the target's hidden states. The block's own lie in the
cache only until the target's take their place.
"""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from convert.drafts.dspark import DSparkConfig
from minimax_jax.engine.speculation import layers
from minimax_jax.engine.speculation.proposer import Anchors, AuxHidden, Drafts, Proposer, Target
from minimax_jax.model.batch import Batch
from minimax_jax.model.layers.linear import Embedding
from minimax_jax.model.layers.norm import RMSNorm
from minimax_jax.model.weights import Blueprint
from pallas_kernels.attention import KVPages
from pallas_kernels.attention.packing import Bounds

Cache = tuple[KVPages, ...]


class MarkovHead(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.markov_w1 = Embedding(blueprint / "markov_w1")
        self.markov_w2 = Embedding(blueprint / "markov_w2")

    def __call__(self, previous: Array) -> Array:
        return self.markov_w2(self.markov_w1.lookup(previous))


class DSpark(Proposer):
    def __init__(self, blueprint: Blueprint, config: DSparkConfig, length: int) -> None:
        self.config, self.length, self.aux_layers = config, length, config.aux_layers
        self.fc = layers.AuxProjection(blueprint / "fc")
        self.hidden_norm = RMSNorm(blueprint / "hidden_norm")
        self.layers = nnx.List(layers.DraftLayer(blueprint / f"layers.{i}") for i in range(config.model.num_layers))
        self.final_norm = RMSNorm(blueprint / "final_norm")
        self.markov_head = MarkovHead(blueprint / "markov_head")

    @property
    def lookahead(self) -> int:
        return self.config.block_size

    def passes(self, count: int) -> int:
        return min(count, 1)

    def describe_cache(self, pages: int, kv_dtype: DTypeLike) -> Cache:
        return tuple(layer.describe_cache(pages, kv_dtype) for layer in self.layers)

    def update(self, cache: Cache, target: Target, batch: Batch, aux: AuxHidden | None, ends: Array) -> Cache:
        assert aux is not None
        context = self.hidden_norm(self.fc.combine(aux))
        return tuple(layer.self_attn.store(context, batch, own) for layer, own in zip(self.layers, cache, strict=True))

    def propose(self, cache: Cache, target: Target, anchors: Anchors, count: int) -> tuple[Cache, Drafts]:
        """The whole block runs whatever the `count`, since each of its tokens sees all the others."""
        block, updated = jnp.arange(self.config.block_size), []
        positions = anchors.positions[:, None] + block
        bounds = Bounds(positions - self.config.window + 1, jnp.broadcast_to(positions[:, -1:] + 1, positions.shape))
        x = target.embed_tokens.lookup(jnp.where(block == 0, anchors.tokens[:, None], self.config.noise_token).ravel())
        for layer, own in zip(self.layers, cache, strict=True):
            x, own = layer(x, layer.input_layernorm(x), anchors, positions, bounds, own)
            updated.append(own)

        h = self.final_norm(x).reshape(*positions.shape, -1)[:, :count]
        logits, tokens = target.lm_head(h.reshape(-1, h.shape[-1])).reshape(len(h), count, -1), [anchors.tokens]
        for place in range(count):
            tokens.append(layers.best_token(logits[:, place] + self.markov_head(tokens[-1])))
        return tuple(updated), jnp.stack(tokens[1:], axis=1)
