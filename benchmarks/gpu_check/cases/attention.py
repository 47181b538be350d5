"""Paged attention. M2 has 48 query heads and 8 KV heads, Text-01 and M1 have 64 and 8, and M3 has 64 and 4."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.gpu_check.case import Case
from pallas_kernels.attention import PAGE_SIZE, KVPages, encoder_attention, paged_decode, paged_prefill, paged_verify

_DIM, _VISION_DIM = 128, 80
_HEAD_BYTES = (2 + 4) * _DIM  # a query in 16 bits, and its output in float32
_PAIR_FLOPS = 2 * 2 * _DIM  # a query's score for one key, and that key's share of the output
_E4M3, _E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2

Heads = tuple[int, int]
"""Query heads and KV heads."""
_M1, _M2, _M3 = (64, 8), (48, 8), (64, 4)


def tiny() -> list[Case]:
    return [
        _prefill(1, 100, (1, 1), context=100),
        _prefill(1, 40, (1, 1), _E4M3, jnp.float16, context=900),
        _decode(1, 300, (3, 1), jnp.float16, jnp.float16),
        _decode(1, 300, (2, 1), _E5M2),
        _verify(1, 4, 300, (6, 1), window=100),
        _encoder(150, 256, 1),
    ]


def released() -> list[Case]:
    return [
        _prefill(1, 8192, _M2),
        _prefill(1, 8192, _M2, _E4M3),
        _prefill(1, 2048, _M1, context=30720),
        _prefill(16, 504, _M3, jnp.float16, jnp.float16),
        _decode(32, 32768, _M2, target_bandwidth=0.85),
        _decode(32, 32768, _M2, _E4M3, target_bandwidth=0.85),
        _decode(32, 32768, _M3, target_bandwidth=0.85),
        _decode(1, 131072, _M1),
        _decode(64, 1000, _M1, jnp.float16, jnp.float16),
        _verify(32, 4, 32768, _M2),
        _encoder(20736, 65536, 16),
    ]


def shards() -> list[Case]:
    return [
        _prefill(1, 8192, (6, 1)),
        _prefill(1, 128, (6, 1), context=100000),
        _prefill(1, 2048, (8, 1), _E5M2, jnp.float16),
        _decode(32, 32768, (6, 1)),
        _decode(1, 131072, (8, 1), _E5M2, jnp.float16),
        _decode(32, 32768, (16, 1), _E4M3),
        _verify(8, 8, 32768, (6, 1), _E4M3),
        _verify(8, 7, 32768, (8, 1), window=4096),
        _encoder(2304, 4096, 2),
    ]


def _encoder(length: int, bucket: int, heads: int) -> Case:
    def arguments() -> tuple[Any, ...]:
        return *jax.random.normal(jax.random.key(0), (3, heads, bucket, _VISION_DIM), jnp.bfloat16), jnp.int32(length)

    return Case(
        name=f"encoder attention: {length:,} patches, {heads} heads",
        arguments=arguments,
        function=encoder_attention,
        variant="encoder",
        bytes=heads * length * _VISION_DIM * (3 * 2 + 4),
        flops=heads * length**2 * 2 * 2 * _VISION_DIM,
    )


def _prefill(
    rows: int,
    length: int,
    heads: Heads,
    stored: DTypeLike = jnp.bfloat16,
    dtype: DTypeLike = jnp.bfloat16,
    context: int = 0,
) -> Case:
    def arguments() -> tuple[Any, ...]:
        row = jnp.arange(rows, dtype=jnp.int32)
        spans = row * length, jnp.full_like(row, length), jnp.full_like(row, context)
        return *draw(rows, length, context + length, heads, stored, dtype), *spans

    after = f" after {context:,}" if context else ""
    return Case(
        name=f"paged prefill: {rows} x {length:,} tokens{after}, {describe(heads, stored, dtype)}",
        arguments=arguments,
        function=paged_prefill,
        variant=variant(stored),
        bytes=rows * (length * heads[0] * _HEAD_BYTES + (context + length) * heads[1] * position_bytes(stored)),
        flops=rows * heads[0] * (length * context + length * (length + 1) // 2) * _PAIR_FLOPS,
        peers={"PyTorch": functools.partial(pytorch, context + length)},
    )


def _decode(
    rows: int,
    end: int,
    heads: Heads,
    stored: DTypeLike = jnp.bfloat16,
    dtype: DTypeLike = jnp.bfloat16,
    target_bandwidth: float | None = None,
) -> Case:
    return Case(
        name=f"paged decode: batch {rows} at {end:,}, {describe(heads, stored, dtype)}",
        arguments=lambda: (*draw(rows, 1, end, heads, stored, dtype), jnp.full(rows, end, jnp.int32)),
        function=paged_decode,
        variant=variant(stored),
        bytes=rows * (heads[0] * _HEAD_BYTES + end * heads[1] * position_bytes(stored)),
        flops=rows * heads[0] * end * _PAIR_FLOPS,
        peers={"PyTorch": functools.partial(pytorch, end)},
        target_bandwidth=target_bandwidth,
    )


def _verify(rows: int, width: int, end: int, heads: Heads, stored: DTypeLike = jnp.bfloat16, window: int = 0) -> Case:
    def arguments() -> tuple[Any, ...]:
        q, cache, table = draw(rows, width, end, heads, stored, jnp.bfloat16)
        ends = jnp.broadcast_to(jnp.arange(end - width, end, dtype=jnp.int32) + 1, (rows, width))
        return q.reshape(rows, width, -1, _DIM), cache, table, ends, ends - (window or end)

    within, seen = f" within {window:,}" * bool(window), window or end
    return Case(
        name=f"paged verify: {rows} x {width} tokens at {end:,}{within}, {describe(heads, stored, jnp.bfloat16)}",
        arguments=arguments,
        function=paged_verify,
        variant=variant(stored),
        bytes=rows * (width * heads[0] * _HEAD_BYTES + seen * heads[1] * position_bytes(stored)),
        flops=rows * width * heads[0] * seen * _PAIR_FLOPS,
    )


def describe(heads: Heads, stored: DTypeLike, dtype: DTypeLike) -> str:
    formats = dict.fromkeys(str(jnp.dtype(each)) for each in (dtype, stored))
    return f"{heads[0]} / {heads[1]} heads, {' and '.join(formats)}"


def variant(stored: DTypeLike) -> str:
    return "FP8 cache" if jnp.dtype(stored).itemsize == 1 else ""


def position_bytes(stored: DTypeLike) -> int:
    """One head's key and value, with their scales if they are FP8."""
    return 2 * (_DIM + 4 if jnp.dtype(stored).itemsize == 1 else 2 * _DIM)


def draw(
    rows: int, length: int, end: int, heads: Heads, stored: DTypeLike, dtype: DTypeLike
) -> tuple[jax.Array, KVPages, jax.Array]:
    """Queries, a full cache, and a table that shuffles its pages."""
    q_key, table_key, *keys = jax.random.split(jax.random.key(0), 6)
    shape = (rows * -(-end // PAGE_SIZE), heads[1], PAGE_SIZE, _DIM)
    k, v = (jax.random.normal(key, shape, dtype).astype(stored) for key in keys[:2])
    scales = [jax.random.uniform(key, shape[:3], minval=0.5, maxval=1.5) for key in keys[2:] if k.itemsize == 1]
    table = jax.random.permutation(table_key, len(k)).reshape(rows, -1)
    return jax.random.normal(q_key, (rows * length, heads[0], _DIM), dtype), KVPages(k, v, *scales), table


def pytorch(end: int, q: Any, cache: KVPages, table: Any, *_: Any) -> Callable[[], object]:
    """PyTorch's attention has no pages and no FP8, so it gets contiguous keys and values of 16 bits, made untimed."""
    from torch.nn.attention.bias import causal_lower_right
    from torch.nn.functional import scaled_dot_product_attention

    def contiguous(stored: Any, scales: Any) -> Any:
        wide = stored if scales is None else (stored.float() * scales[..., None]).to(q.dtype)
        return wide[table.long()].transpose(1, 2).flatten(2, 3)[:, :, :end].contiguous()

    k, v = contiguous(cache.keys, cache.key_scales), contiguous(cache.values, cache.value_scales)
    q = q.unflatten(0, (len(table), -1)).transpose(1, 2)
    length = q.shape[2]
    mask = causal_lower_right(length, end) if 1 < length < end else None
    return functools.partial(scaled_dot_product_attention, q, k, v, mask, is_causal=length == end, enable_gqa=True)
