"""The softmax mixers: grouped-query attention with partial RoPE, over the whole past or over chosen blocks of it."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import pages_for
from minimax_jax.model.layers.linear import Linear
from minimax_jax.model.layers.norm import RMSNorm
from minimax_jax.model.layers.rope import rotate
from minimax_jax.model.weights import Blueprint
from pallas_kernels.attention import PAGE_SIZE, KVPages, empty_pages, paged_decode, paged_prefill, write_pages
from pallas_kernels.attention.packing import locate_tokens
from pallas_kernels.attention.xla import causal_attention
from pallas_kernels.sparse import select_blocks, sparse_attention

Heads = Float[Array, "tokens heads dim"]


class SoftmaxAttention(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.config = config = blueprint.config
        self.dtype = blueprint.dtype
        self.kernels = blueprint.kernels
        self.q_proj = Linear(blueprint / "q_proj", ("heads", None))
        self.k_proj = Linear(blueprint / "k_proj", ("kv_heads", None))
        self.v_proj = Linear(blueprint / "v_proj", ("kv_heads", None))
        self.o_proj = Linear(blueprint / "o_proj", (None, "heads"))
        spans_heads, normed = config.qk_norm == "projection", config.qk_norm != "none"
        self.q_norm = RMSNorm(blueprint / "q_norm", "heads" if spans_heads else None) if normed else None
        self.k_norm = RMSNorm(blueprint / "k_norm", "kv_heads" if spans_heads else None) if normed else None

    def __call__(self, h: Hidden, batch: Batch, cache: KVPages | None) -> tuple[Hidden, KVPages | None]:
        """This device's heads' part of the output, and the cache with the new tokens in it."""
        dim = self.config.head_dim
        q = self._position(self.q_proj(h), self.q_norm, dim, batch).astype(self.dtype)
        k = self._position(self.k_proj(h), self.k_norm, dim, batch)
        out, cache = self._attend(h, q, k, self.v_proj(h).reshape(len(h), -1, dim), batch, cache)
        return self.o_proj(out.reshape(len(h), -1)), cache

    def _position(self, x: Float32[Array, "tokens features"], norm: RMSNorm | None, dim: int, batch: Batch) -> Heads:
        """Norm a projection, whole or head by head as the norm's width says, then split and rotate it."""
        if norm is not None:
            x = norm(x.reshape(len(x), -1, norm.weight.shape[0]))
        return rotate(x.reshape(len(x), -1, dim), batch.positions, self.config.rotary_dim, self.config.rope_theta)

    def _attend(
        self, h: Hidden, q: Heads, k: Heads, v: Heads, batch: Batch, cache: KVPages | None
    ) -> tuple[Heads, KVPages | None]:
        if cache is None:
            q, k, v = (batch.unpack(x.astype(self.dtype)) for x in (q, k, v))
            return causal_attention(q, k, v, positions=batch.unpack(batch.positions)), None
        cache = write_pages(cache, k, v, batch.pages, batch.positions)
        if batch.decode:
            return paged_decode(q, cache, batch.page_table, batch.positions + 1, kernels=self.kernels), cache
        return paged_prefill(q, cache, batch.page_table, *batch.spans, kernels=self.kernels), cache


class SparseAttention(SoftmaxAttention):
    """Each KV head has an index query, which chooses its group's blocks by one index key that all heads share."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        assert blueprint.config.sparse is not None
        self.sparse = blueprint.config.sparse
        self.index_q_proj = Linear(blueprint / "index_q_proj", ("kv_heads", None))
        self.index_k_proj = Linear(blueprint / "index_k_proj", (None, None))
        self.index_q_norm = RMSNorm(blueprint / "index_q_norm")
        self.index_k_norm = RMSNorm(blueprint / "index_k_norm")

    def _attend(
        self, h: Hidden, q: Heads, k: Heads, v: Heads, batch: Batch, cache: KVPages | None
    ) -> tuple[Heads, KVPages | None]:
        dim, size = self.sparse.index_dim, self.sparse.block_size
        # A choice has no gradient.
        index_q = lax.stop_gradient(self._position(self.index_q_proj(h), self.index_q_norm, dim, batch))
        index_k = lax.stop_gradient(self._position(self.index_k_proj(h), self.index_k_norm, dim, batch))
        if cache is None:
            blocks = batch.unpack(self._select(index_q, *self._scratch_pages(index_k, batch), batch))
            q, k, v = (batch.unpack(x.astype(self.dtype)) for x in (q, k, v))
            return causal_attention(q, k, v, blocks, size, batch.unpack(batch.positions)), None
        cache = write_pages(cache, k, v, batch.pages, batch.positions, index_k)
        blocks = self._select(index_q, cache, batch.page_table, batch)
        out = sparse_attention(q, cache, blocks, batch.page_table, *batch.spans, block_size=size, kernels=self.kernels)
        return out, cache

    def _select(
        self, index_q: Heads, cache: KVPages, page_table: Int[Array, "rows pages"], batch: Batch
    ) -> Int[Array, "tokens kv_heads top_blocks"]:
        return select_blocks(
            index_q.astype(self.dtype),
            cache,
            page_table,
            *batch.spans,
            block_size=self.sparse.block_size,
            top_blocks=self.sparse.top_blocks,
            init_blocks=self.sparse.init_blocks,
            local_blocks=self.sparse.local_blocks,
            kernels=self.kernels,
        )

    def _scratch_pages(self, index_k: Heads, batch: Batch) -> tuple[KVPages, Int[Array, "rows pages"]]:
        """Whole sequences' index keys laid out as a cache, so that one op chooses the blocks on every path."""
        (tokens, _, dim), sizes = index_k.shape, pages_for(batch.lengths)
        table = (jnp.cumsum(sizes) - sizes)[:, None] + jnp.arange(pages_for(tokens // batch.lanes))
        rows, positions = locate_tokens(tokens, *batch.spans)
        keys = jnp.zeros(((tokens // PAGE_SIZE + len(sizes)) * PAGE_SIZE, 1, dim), self.dtype)
        places = jnp.where(positions >= 0, table[rows, 0] * PAGE_SIZE + positions, len(keys))
        pages = keys.at[places].set(index_k.astype(self.dtype), mode="drop").reshape(-1, 1, PAGE_SIZE, dim)
        return empty_pages(0, 1, 1, self.dtype)._replace(index_keys=pages), table
