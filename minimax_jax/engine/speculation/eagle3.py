"""EAGLE-3: one layer, which turns the target's hidden states at a token, and the next token, into the one after.

Each pair is cached at the position of its token, which is one past that of its hidden states. Cached at theirs, a
page's last row would hold a token of the next page, and could not be shared. Position 0 has no pair.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int

from convert.drafts.eagle3 import Eagle3Config
from minimax_jax.engine.speculation import layers
from minimax_jax.engine.speculation.proposer import Anchors, AuxHidden, Drafts, Proposer, Target
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.layers.linear import Embedding
from minimax_jax.model.layers.norm import RMSNorm
from minimax_jax.model.sharding import sharding
from minimax_jax.model.weights import Blueprint, Frozen
from pallas_kernels.attention import PAGE_SIZE, KVPages
from pallas_kernels.attention.packing import Bounds, locate_tokens


class Cache(NamedTuple):
    kv: KVPages
    last: Float32[Array, "pages hidden"]
    """The combined hidden states of each page's last token so far, which the next token is paired with."""

    def before(self, page_table: Int[Array, "rows pages"], positions: Int[Array, " rows"]) -> Hidden:
        pages = jnp.take_along_axis(page_table, (positions[:, None] - 1) // PAGE_SIZE, axis=1, mode="clip")
        return jnp.where(positions[:, None] > 0, self.last[pages[:, 0]], 0)


class Eagle3Layer(layers.DraftLayer):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.hidden_norm = RMSNorm(blueprint / "hidden_norm")

    def pair(self, embedded: Hidden, g: Hidden) -> Float32[Array, "tokens 2*hidden"]:
        return jnp.concatenate([self.input_layernorm(embedded), self.hidden_norm(g)], axis=1)


class Eagle3(Proposer):
    def __init__(self, blueprint: Blueprint, config: Eagle3Config, length: int) -> None:
        self.config, self.length, self.aux_layers, self.mesh = config, length, config.aux_layers, blueprint.mesh
        self.input_norm = RMSNorm(blueprint / "input_norm") if config.norm_before_fc else None
        self.fc_norm = nnx.List(
            RMSNorm(blueprint / f"fc_norm.{i}") for i in range(len(self.aux_layers) * config.fc_norm)
        )
        self.fc = layers.AuxProjection(blueprint / "fc")
        self.embed_tokens = Embedding(blueprint / "embed_tokens") if "embed_tokens.weight" in blueprint else None
        self.layers = nnx.List([Eagle3Layer(blueprint / "layers.0")])
        self.norm = RMSNorm(blueprint / "norm")
        self.lm_head = Embedding(blueprint / "lm_head")
        self.d2t = blueprint.declare("d2t", (None,), jnp.int32, Frozen) if "d2t" in blueprint else None

    def passes(self, count: int) -> int:
        return count

    def describe_cache(self, pages: int, kv_dtype: DTypeLike) -> Cache:
        last: Any = jax.ShapeDtypeStruct(
            (pages, self.config.model.hidden_size), jnp.float32, sharding=sharding(self.mesh, ("batch",))
        )
        return Cache(self.layers[0].describe_cache(pages, kv_dtype), last)

    def update(self, cache: Cache, target: Target, batch: Batch, aux: AuxHidden | None, ends: Array) -> Cache:
        """With one layer, a key and a value depend on their own pair alone, so a prompt needs no attention."""
        assert aux is not None
        (layer,), g = self.layers, self._combine(aux)
        firsts = jnp.where(batch.lengths > 0, batch.starts, len(g))
        before = jnp.roll(g, 1, axis=0).at[firsts].set(cache.before(batch.page_table, batch.context), mode="drop")
        kv = layer.self_attn.store(layer.pair(self._embed(target, batch.tokens), before), batch, cache.kv)

        end, after = ends[locate_tokens(len(g), *batch.spans)[0]], batch.positions + 1
        pages = jnp.where((after == end) | ((after < end) & (after % PAGE_SIZE == 0)), batch.pages, -1)
        return Cache(kv, cache.last.at[pages].set(g, mode="drop", wrap_negative_indices=False))

    def propose(self, cache: Cache, target: Target, anchors: Anchors, count: int) -> tuple[Cache, Drafts]:
        (layer,), tokens, kv, drafts = self.layers, anchors.tokens, cache.kv, []
        g = cache.before(anchors.page_table, anchors.positions)
        for ahead in range(count):
            positions = anchors.positions[:, None] + ahead
            h, bounds = layer.pair(self._embed(target, tokens), g), Bounds(jnp.ones_like(positions), positions + 1)
            x, kv = layer(
                layer.hidden_norm(g) if self.config.norm_before_residual else g, h, anchors, positions, bounds, kv
            )
            g, tokens = self.norm(x) if self.config.norm_output else x, layers.best_token(self.lm_head(self.norm(x)))
            drafts.append(tokens := tokens if self.d2t is None else tokens + self.d2t[...][tokens])
        return cache._replace(kv=kv), jnp.stack(drafts, axis=1)

    def _combine(self, aux: AuxHidden) -> Hidden:
        aux = aux if self.input_norm is None else self.input_norm(aux)
        if self.fc_norm:
            parts = jnp.split(aux, len(self.fc_norm), axis=1)
            aux = jnp.concatenate([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], axis=1)
        return self.fc.combine(aux)

    def _embed(self, target: Target, tokens: Int[Array, " tokens"]) -> Hidden:
        return (target.embed_tokens if self.embed_tokens is None else self.embed_tokens).lookup(tokens)
