"""M3's sparse attention: its two ops alone, and the whole layer, for which the published times are."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from benchmarks.gpu_check.case import Case
from benchmarks.gpu_check.cases import attention
from convert.config.model import ModelConfig, Residual, SparseConfig
from convert.tensors.table import expected_tensors
from minimax_jax.model.batch import Batch
from minimax_jax.model.layers.softmax import SparseAttention
from minimax_jax.model.sharding import MESH_AXES
from minimax_jax.model.weights import Blueprint
from pallas_kernels.attention import PAGE_SIZE, KVPages
from pallas_kernels.attention.packing import Packing
from pallas_kernels.dispatch import Kernels
from pallas_kernels.sparse import select_blocks, sparse_attention

_DIM, _TOP, _HIDDEN = 128, 16, 6144
_BF16, _F16, _E4M3, _E5M2 = jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2
_WHOLE, _SHARD = (64, 4), (8, 1)


class _Step(NamedTuple):
    """Rows that each end with `length` new tokens. One token a row is decoding."""

    rows: int
    length: int
    end: int

    def __str__(self) -> str:
        if self.length == 1:
            return f"decode: batch {self.rows} at {self.end:,}"
        after = f" after {self.end - self.length:,}" if self.end > self.length else ""
        return f"prefill: {self.rows} x {self.length:,} tokens{after}"

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    @property
    def positions(self) -> np.ndarray:
        return np.tile(np.arange(self.end - self.length, self.end), self.rows)

    def spans(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        row = jnp.arange(self.rows, dtype=jnp.int32)
        return row * self.length, jnp.full_like(row, self.length), jnp.full_like(row, self.end - self.length)


_PROMPT, _CHUNK = _Step(1, 32768, 32768), _Step(1, 2048, 131072)
_ONE, _MANY = _Step(1, 1, 131072), _Step(32, 1, 131072)


def tiny() -> list[Case]:
    prefill, decode = _Step(1, 6, 400), _Step(1, 1, 400)
    return [
        _select(prefill, 2, top=2),
        _select(decode, 2, _F16, top=2),
        _attend(prefill, (16, 1), _E4M3, top=2),
        _attend(decode, (2, 1), _F16, _F16, top=2),
    ]


def released() -> list[Case]:
    return [
        _layer(_PROMPT, target_ms=22),
        _layer(_ONE, target_ms=0.10),
        _layer(_MANY, target_bandwidth=0.95),
        _select(_PROMPT, 4),
        _select(_ONE, 4),
        _select(_MANY, 4),
        _attend(_PROMPT, _WHOLE),
        _attend(_CHUNK, _WHOLE, _E4M3),
        _attend(_ONE, _WHOLE),
        _attend(_MANY, _WHOLE, _E4M3),
    ]


def shards() -> list[Case]:
    return [
        _select(_CHUNK, 1, _F16),
        _select(_MANY, 1, _F16),
        _attend(_CHUNK, _SHARD),
        _attend(_CHUNK, _SHARD, _E5M2, _F16),
        _attend(_MANY, _SHARD, _F16, _F16),
        _attend(_Step(8, 8, 131072), _SHARD),  # as in verifying
    ]


def _select(step: _Step, heads: int, dtype: DTypeLike = _BF16, top: int = _TOP) -> Case:
    def arguments() -> tuple[Any, ...]:
        # The op reads only the index keys.
        q, cache, table = attention.draw(*step, (heads, 1), dtype, dtype)
        unused = cache.keys[:1]
        return q, KVPages(unused, unused, index_keys=cache.keys), table, *step.spans()

    return Case(
        name=f"sparse select {step}, {heads} heads, {jnp.dtype(dtype)}",
        arguments=arguments,
        function=functools.partial(select_blocks, top_blocks=top),
        bytes=step.tokens * heads * (2 * _DIM + 4 * top) + step.rows * step.end * 2 * _DIM,
        flops=_scoring_flops(step, heads),
    )


def _attend(
    step: _Step, heads: tuple[int, int], stored: DTypeLike = _BF16, dtype: DTypeLike = _BF16, top: int = _TOP
) -> Case:
    def arguments() -> tuple[Any, ...]:
        # Neighbours choose independently, which is the worst case: a trained model's share many of their blocks.
        q, cache, table = attention.draw(*step, heads, stored, dtype)
        block, own = jnp.arange(table.shape[1]), jnp.asarray(step.positions[:, None, None] // PAGE_SIZE)
        scores = jax.random.uniform(jax.random.key(1), (step.tokens, heads[1], len(block)))
        blocks = jnp.sort(jax.lax.top_k(jnp.where(block > own, -1, scores + (block == own)), top)[1])
        return q, cache, table, jnp.where(blocks <= own, blocks, -1), *step.spans()

    def function(q: Any, cache: KVPages, table: Any, blocks: Any, *spans: Any, kernels: Kernels) -> jax.Array:
        return sparse_attention(q, cache, blocks, table, *spans, kernels=kernels)

    return Case(
        name=f"sparse attention {step}, {attention.describe(heads, stored, dtype)}",
        arguments=arguments,
        function=function,
        variant=attention.variant(stored),
        bytes=step.tokens * heads[0] * (2 + 4) * _DIM + _chosen_bytes(step, heads[1], stored, top),
        flops=_attention_flops(step, heads[0], top),
        peers={"PyTorch, dense": functools.partial(attention.pytorch, step.end)},
    )


def _layer(step: _Step, **targets: Any) -> Case:
    """The model's own mixer in bfloat16: six projections, norms, RoPE, the write to the cache, and both ops."""
    (heads, kv_heads), described = _WHOLE, jax.tree.leaves(_mixer("xla"))
    matrices = sum(weight.size for weight in described if weight.ndim == 2)

    def arguments() -> tuple[Any, ...]:
        _, cache, table = attention.draw(*step, _WHOLE, _BF16, _BF16)
        h_key, index_key, *keys = jax.random.split(jax.random.key(1), 2 + len(described))
        weights = [
            jax.random.normal(key, weight.shape, weight.dtype) * weight.shape[-1] ** -0.5
            for key, weight in zip(keys, described, strict=True)
        ]
        cache = cache._replace(index_keys=jax.random.normal(index_key, (table.size, 1, PAGE_SIZE, _DIM), _BF16))
        tokens, slots = jnp.zeros(step.tokens, jnp.int32), jnp.zeros(step.rows, jnp.int32)
        batch = Batch.build(tokens, Packing(table, *step.spans()), slots, decode=step.length == 1)
        return weights, jax.random.normal(h_key, (step.tokens, _HIDDEN), _BF16), batch, cache

    def function(weights: list[jax.Array], *inputs: Any, kernels: Kernels) -> tuple[jax.Array, KVPages]:
        return jax.tree.unflatten(jax.tree.structure(_mixer(kernels)), weights)(*inputs)

    read = 2 * matrices + step.rows * step.end * 2 * _DIM + _chosen_bytes(step, kv_heads, _BF16, _TOP)
    return Case(
        name=f"sparse layer {step}, {attention.describe(_WHOLE, _BF16, _BF16)}",
        arguments=arguments,
        function=function,
        in_place=3,
        bytes=read + step.tokens * (2 + 4) * _HIDDEN,
        flops=2 * step.tokens * matrices + _scoring_flops(step, kv_heads) + _attention_flops(step, heads, _TOP),
        # Rounding in a projection can tip a near tie, and one other block changes a random output by a third.
        tolerance=0.03,
        **targets,
    )


def _mixer(kernels: Kernels) -> SparseAttention:
    config = ModelConfig(
        vocab_size=1,
        hidden_size=_HIDDEN,
        mixers=("sparse",),
        norm_eps=1e-6,
        tied_embeddings=False,
        max_positions=None,
        num_heads=_WHOLE[0],
        num_kv_heads=_WHOLE[1],
        head_dim=_DIM,
        rotary_dim=64,
        rope_theta=5e6,
        qk_norm="head",
        post_norm=False,
        lightning_residual=Residual(),
        softmax_residual=Residual(),
        mlp_residual=Residual(),
        num_experts=1,
        experts_per_token=1,
        expert_width=1,
        router="sigmoid",
        router_bias=False,
        sparse=SparseConfig(index_dim=_DIM, block_size=PAGE_SIZE, top_blocks=_TOP, init_blocks=0, local_blocks=1),
        norm_offset=1.0,
    )
    mesh: Any = jax.sharding.AbstractMesh((1,) * len(MESH_AXES), MESH_AXES)
    blueprint = Blueprint(config, expected_tensors(config), mesh, jnp.dtype(_BF16), kernels)
    return SparseAttention(blueprint / "layers.0.self_attn")


def _scoring_flops(step: _Step, heads: int) -> int:
    return 2 * _DIM * heads * int((step.positions + 1).sum())


def _attention_flops(step: _Step, heads: int, top: int) -> int:
    visible = np.minimum(step.positions // PAGE_SIZE, top - 1) * PAGE_SIZE + step.positions % PAGE_SIZE + 1
    return 2 * 2 * _DIM * heads * int(visible.sum())


def _chosen_bytes(step: _Step, kv_heads: int, stored: DTypeLike, top: int) -> int:
    return step.rows * kv_heads * min(step.end, step.length * top * PAGE_SIZE) * attention.position_bytes(stored)
