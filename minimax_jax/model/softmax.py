"""The softmax mixer: grouped-query attention with partial RoPE."""

from flax import nnx
from jaxtyping import Array, Float32

from minimax_jax.batch import Batch
from minimax_jax.model.linear import Linear
from minimax_jax.model.norm import RMSNorm
from minimax_jax.model.rope import rotate
from minimax_jax.model.weights import Blueprint
from pallas_kernels.attention.pages import KVPages, write_pages
from pallas_kernels.attention.xla import causal_attention, paged_decode, paged_prefill


class SoftmaxAttention(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.config = config = blueprint.config
        self.dtype = blueprint.dtype
        self.q_proj = Linear(blueprint / "q_proj", ("heads", None))
        self.k_proj = Linear(blueprint / "k_proj", ("kv_heads", None))
        self.v_proj = Linear(blueprint / "v_proj", ("kv_heads", None))
        self.o_proj = Linear(blueprint / "o_proj", (None, "heads"))
        if config.qk_norm == "projection":
            self.q_norm = RMSNorm(blueprint / "q_norm", config.norm_eps, "heads")
            self.k_norm = RMSNorm(blueprint / "k_norm", config.norm_eps, "kv_heads")

    def __call__(
        self, h: Float32[Array, "tokens hidden"], batch: Batch, cache: KVPages | None
    ) -> tuple[Float32[Array, "tokens hidden"], KVPages | None]:
        """This device's heads' part of the output, and the cache with the new tokens in it."""
        config, tokens = self.config, h.shape[0]
        q, k, v = self.q_proj(h), self.k_proj(h), self.v_proj(h)
        if config.qk_norm == "projection":
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (x.reshape(tokens, -1, config.head_dim) for x in (q, k, v))
        q, k = (rotate(x, batch.positions, config.rotary_dim, config.rope_theta) for x in (q, k))
        q = q.astype(self.dtype)

        if cache is None:
            rows = batch.starts.shape[0]
            out = causal_attention(*(x.astype(self.dtype).reshape(rows, -1, *x.shape[1:]) for x in (q, k, v)))
        else:
            cache = write_pages(cache, k, v, batch.pages, batch.positions)
            if batch.decode:
                out = paged_decode(q, cache, batch.page_table, batch.positions + 1)
            else:
                out = paged_prefill(q, cache, batch.page_table, batch.starts, batch.lengths, batch.context)
        return self.o_proj(out.reshape(tokens, -1)), cache
