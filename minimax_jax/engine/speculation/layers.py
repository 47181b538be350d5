"""The parts that draft models share."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int

from minimax_jax.engine.speculation.proposer import Anchors, AuxHidden
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.collectives import dtype_of_sums, group_size, shard_index, sum_over_group
from minimax_jax.model.layers.linear import Linear
from minimax_jax.model.layers.mlp import MLP
from minimax_jax.model.layers.norm import RMSNorm
from minimax_jax.model.layers.softmax import SoftmaxAttention
from minimax_jax.model.sharding import sharding
from minimax_jax.model.weights import Blueprint
from pallas_kernels.attention import KVPages, empty_pages, paged_verify, write_pages
from pallas_kernels.attention.packing import Bounds
from pallas_kernels.rope import rotate_and_cache, rotate_heads

Positions = Int[Array, "rows width"]


class DraftAttention(SoftmaxAttention):
    """Every device has KV heads of its own, since the mesh was laid out for the target's."""

    kv_axis = "heads"

    def store(self, h: Hidden, batch: Batch, cache: KVPages) -> KVPages:
        """Cache the keys and values of tokens that need no output."""
        projected = jnp.concatenate([self.k_proj(h), self.v_proj(h)], axis=1)
        norms = self._norms(projected)._replace(q=None)
        _, k, v = rotate_heads(projected, batch.positions, norms, self.layout._replace(heads=0))
        return write_pages(cache, k, v, batch.pages, batch.positions)

    def attend(
        self, h: Hidden, anchors: Anchors, positions: Positions, bounds: Bounds, cache: KVPages
    ) -> tuple[Hidden, KVPages]:
        projected, places = self.project(h), (anchors.pages(positions).ravel(), positions.ravel())
        (q,), cache = rotate_and_cache(
            projected, cache, *places, self._norms(projected), self.layout, kernels=self.kernels
        )
        q, ends = q.reshape(*positions.shape, *q.shape[1:]), jnp.minimum(bounds.ends, anchors.room[:, None])
        out = paged_verify(q, cache, anchors.page_table, ends, bounds.begins, kernels=self.kernels, narrow=True)
        return self.o_proj.partial_sum(out.reshape(len(h), -1)), cache


class DraftLayer(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.config, self.mesh, self.dtype = blueprint.config, blueprint.mesh, blueprint.dtype
        self.input_layernorm = RMSNorm(blueprint / "input_layernorm")
        self.self_attn = DraftAttention(blueprint / "self_attn")
        self.post_attention_layernorm = RMSNorm(blueprint / "post_attention_layernorm")
        self.mlp = MLP(blueprint / "mlp")

    def __call__(
        self, x: Hidden, h: Hidden, anchors: Anchors, positions: Positions, bounds: Bounds, cache: KVPages
    ) -> tuple[Hidden, KVPages]:
        """`x` is the residual, and `h` the attention's input."""
        mixed, cache = self.self_attn.attend(h, anchors, positions, bounds, cache)
        narrow = dtype_of_sums(self.dtype)
        x += sum_over_group(mixed.astype(narrow))
        return x + sum_over_group(self.mlp(self.post_attention_layernorm(x)).astype(narrow)), cache

    def describe_cache(self, pages: int, kv_dtype: DTypeLike) -> Any:
        cache = jax.eval_shape(lambda: empty_pages(pages, self.config.num_kv_heads, self.config.head_dim, kv_dtype))
        return jax.tree.map(lambda array: array.update(sharding=sharding(self.mesh, ("batch", "heads"))), cache)


class AuxProjection(Linear):
    """From the target's hidden states to one. Each device multiplies its share of the columns."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint, (None, "mlp_width"))

    def combine(self, aux: AuxHidden) -> Hidden:
        width = aux.shape[1] // group_size()
        return sum_over_group(self(lax.dynamic_slice_in_dim(aux, shard_index("mlp_width") * width, width, axis=1)))


def best_token(logits: Float32[Array, "rows share"]) -> Int[Array, " rows"]:
    """From each device's share of the logits. Only their best travel, and float32 holds any id exactly."""
    if group_size() == 1:
        return logits.argmax(1)
    own = jnp.stack([logits.max(1), logits.argmax(1) + shard_index("vocab") * logits.shape[1]])
    values, ids = sum_over_group(jnp.where(jnp.arange(group_size()) == shard_index("vocab"), own[..., None], 0))
    return jnp.take_along_axis(ids, values.argmax(1)[:, None], axis=1)[:, 0].astype(jnp.int32)
