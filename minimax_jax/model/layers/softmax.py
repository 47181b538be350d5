"""The softmax mixers: grouped-query attention with partial RoPE, over the whole past or over chosen blocks of it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import pages_for
from minimax_jax.model.collectives import sum_over_group
from minimax_jax.model.layers.linear import Linear, Projections
from minimax_jax.model.layers.norm import RMSNorm, head_squares
from minimax_jax.model.sharding import ways
from minimax_jax.model.weights import Blueprint
from pallas_kernels.attention import PAGE_SIZE, KVPages, empty_pages, paged_decode, paged_prefill, paged_verify
from pallas_kernels.attention.packing import locate_tokens
from pallas_kernels.attention.xla import causal_attention
from pallas_kernels.rope import HeadLayout, Norms, rotate_and_cache, rotate_heads
from pallas_kernels.sparse import select_blocks, sparse_attention

Heads = Float[Array, "tokens heads dim"]


class SoftmaxAttention(Projections):
    kv_axis = "kv_heads"

    def __init__(self, blueprint: Blueprint) -> None:
        self.config = config = blueprint.config
        self.dtype = blueprint.dtype
        self.kernels = blueprint.kernels
        self.q_proj = Linear(blueprint / "q_proj", ("heads", None))
        self.k_proj = Linear(blueprint / "k_proj", (self.kv_axis, None))
        self.v_proj = Linear(blueprint / "v_proj", (self.kv_axis, None))
        self.o_proj = Linear(blueprint / "o_proj", (None, "heads"))
        spans_heads, normed = config.qk_norm == "projection", config.qk_norm != "none"
        self.q_norm = RMSNorm(blueprint / "q_norm", "heads" if spans_heads else None) if normed else None
        self.k_norm = RMSNorm(blueprint / "k_norm", "kv_heads" if spans_heads else None) if normed else None
        self.projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
        self.layout = HeadLayout(
            heads=config.num_heads // ways(blueprint.mesh, "heads"),
            kv_heads=config.num_kv_heads // ways(blueprint.mesh, self.kv_axis),
            dim=config.head_dim,
            index_dim=0,
            rotary_dim=config.rotary_dim,
            theta=config.rope_theta,
            eps=config.norm_eps,
            offset=config.norm_offset,
            dtype=self.dtype.name,
            shards=ways(blueprint.mesh, "heads"),
        )

    def __call__(self, h: Hidden, batch: Batch, cache: KVPages | None) -> tuple[Hidden, KVPages | None]:
        """This device's heads' part of the output, and the cache with the new tokens in it."""
        projected = self.project(h)
        norms = self._norms(projected)
        if cache is None:
            parts = rotate_heads(projected, batch.positions, norms, self.layout)
            out = self._attend_whole(batch, *(x.astype(self.dtype) for x in parts))
        else:
            places = batch.pages, batch.positions
            queries, cache = rotate_and_cache(projected, cache, *places, norms, self.layout, kernels=self.kernels)
            out, _ = batch.by_phase(lambda batch, cache, *qs: (self._attend(batch, cache, *qs), cache), cache, *queries)
        return self.o_proj.partial_sum(out.reshape(len(h), -1)), cache

    def _norms(self, projected: Float32[Array, "tokens features"]) -> Norms:
        if self.q_norm is None or self.k_norm is None:
            return Norms()
        q, k, whole = self.q_norm.weight[...], self.k_norm.weight[...], self.config.qk_norm == "projection"
        # Those of q and k go in one collective, since XLA would join two into an NCCL call.
        return Norms(q, k, squares=sum_over_group(head_squares(projected, self.layout.dim)) if whole else None)

    def _attend_whole(self, batch: Batch, *parts: Heads) -> Heads:
        q, k, v = map(batch.unpack, parts)
        return causal_attention(q, k, v, positions=batch.unpack(batch.positions))

    def _attend(self, batch: Batch, cache: KVPages, *queries: Heads) -> Heads:
        (q,) = queries
        if batch.verifies:
            ends = batch.by_row(batch.positions + 1)
            out = paged_verify(batch.by_row(q), cache, batch.page_table, ends, kernels=self.kernels, narrow=True)
            return out.reshape(q.shape)
        if batch.decode:
            return paged_decode(q, cache, batch.page_table, batch.positions + 1, kernels=self.kernels, narrow=True)
        return paged_prefill(q, cache, batch.page_table, *batch.spans, kernels=self.kernels).astype(q.dtype)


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
        self.projections += ("index_q_proj", "index_k_proj")
        self.layout = self.layout._replace(index_dim=self.sparse.index_dim)

    def _norms(self, projected: Float32[Array, "tokens features"]) -> Norms:
        index_q, index_k = self.index_q_norm.weight[...], self.index_k_norm.weight[...]
        return super()._norms(projected)._replace(index_q=index_q, index_k=index_k)

    def _attend_whole(self, batch: Batch, *parts: Heads) -> Heads:
        (q, k, v), blocks = map(batch.unpack, parts[:3]), batch.unpack(self._select_whole(batch, *parts[3:]))
        return causal_attention(q, k, v, blocks, self.sparse.block_size, batch.unpack(batch.positions))

    def chosen_blocks(self, h: Hidden, batch: Batch) -> Int[Array, "tokens kv_heads top_blocks"]:
        """Those of a call with no cache."""
        parts = rotate_heads(projected := self.project(h), batch.positions, self._norms(projected), self.layout)
        return self._select_whole(batch, *(x.astype(self.dtype) for x in parts[3:]))

    def _select_whole(self, batch: Batch, *index: Heads) -> Int[Array, "tokens kv_heads top_blocks"]:
        index_q, index_k = lax.stop_gradient(index)  # A choice has none.
        return self._select(index_q, *self._scratch_pages(index_k, batch), batch)

    def _attend(self, batch: Batch, cache: KVPages, *queries: Heads) -> Heads:
        (q, index_q), table, size = queries, batch.page_table, self.sparse.block_size
        blocks = self._select(index_q, cache, table, batch)
        return sparse_attention(
            q,
            cache,
            blocks,
            table,
            *batch.spans,
            block_size=size,
            kernels=self.kernels,
            narrow=True,
            uniform=batch.verifies,
        )

    def _select(
        self, index_q: Heads, cache: KVPages, page_table: Int[Array, "rows pages"], batch: Batch
    ) -> Int[Array, "tokens kv_heads top_blocks"]:
        return select_blocks(
            index_q,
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
        pages = keys.at[places].set(index_k, mode="drop").reshape(-1, 1, PAGE_SIZE, dim)
        return empty_pages(0, 1, 1, self.dtype)._replace(index_keys=pages), table
