"""Lightning attention, which Text-01 and M1 have with 64 heads 128 wide."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.gpu_check.case import Case
from pallas_kernels.lightning import (
    activate_and_decode,
    lightning_commit,
    lightning_decode,
    lightning_prefill,
    lightning_verify,
)

_DIM = 128
_STATE_BYTES = 4 * _DIM * _DIM
_TOKEN_BYTES = (3 * 2 + 4) * _DIM  # q, k and v in 16 bits, and the output in float32
_TOKEN_FLOPS = 2 * 2 * _DIM * _DIM  # outer(k, v) into the state, and q @ state


def tiny() -> list[Case]:
    return [
        _prefill(1, 300, 1),
        _prefill(2, 40, 1, jnp.float16),
        _activate_and_decode(2, 2),
        _decode(1, 1, jnp.float16),
        _verify(1, 3, 1),
    ]


def released() -> list[Case]:
    return [
        _prefill(1, 8192, 64, target_ms=0.35),
        _prefill(1, 8192, 64, jnp.float16),
        _prefill(1, 2048, 64),
        _prefill(16, 500, 64),
        _decode(64, 64, target_bandwidth=0.85),
        _decode(1, 64),
        _verify(64, 4, 64),
    ]


def shards() -> list[Case]:
    return [
        _prefill(1, 8192, 8),
        _prefill(1, 2048, 8),
        _prefill(1, 8192, 4, jnp.float16),
        _activate_and_decode(64, 8),
        _decode(64, 8, jnp.float16),
        _decode(1, 8),
        _verify(8, 5, 8),
    ]


def _prefill(
    sequences: int, length: int, heads: int, dtype: DTypeLike = jnp.bfloat16, target_ms: float | None = None
) -> Case:
    def arguments() -> tuple[jax.Array, ...]:
        row = jnp.arange(sequences, dtype=jnp.int32)
        return *_draw(sequences * length, sequences, heads, dtype), row * length, jnp.full_like(row, length), row, row

    return Case(
        name=f"lightning prefill: {sequences} x {length:,} tokens, {heads} heads, {jnp.dtype(dtype)}",
        arguments=arguments,
        function=lightning_prefill,
        in_place=4,
        bytes=sequences * heads * (length * _TOKEN_BYTES + 2 * _STATE_BYTES),
        flops=sequences * heads * length * _TOKEN_FLOPS,
        peers={"flash-linear-attention": functools.partial(_fla, "chunk_simple_gla")},
        target_ms=target_ms,
    )


def _decode(rows: int, heads: int, dtype: DTypeLike = jnp.bfloat16, target_bandwidth: float | None = None) -> Case:
    def arguments() -> tuple[jax.Array, ...]:
        row = jnp.arange(rows, dtype=jnp.int32)
        return *_draw(rows, rows, heads, dtype), row, row

    return Case(
        name=f"lightning decode: batch {rows}, {heads} heads, {jnp.dtype(dtype)}",
        arguments=arguments,
        function=lightning_decode,
        in_place=4,
        bytes=rows * heads * (_TOKEN_BYTES + 2 * _STATE_BYTES),
        flops=0,
        peers={"flash-linear-attention": functools.partial(_fla, "fused_recurrent_simple_gla")},
        target_bandwidth=target_bandwidth,
    )


def _activate_and_decode(rows: int, heads: int) -> Case:
    """As the model decodes."""

    def arguments() -> tuple[Any, ...]:
        (*_, slopes, pool), row = _draw(rows, rows, heads, jnp.bfloat16), jnp.arange(rows, dtype=jnp.int32)
        return jax.random.normal(jax.random.key(1), (rows, 4 * heads * _DIM)), slopes, jnp.int32(0), pool, row, row

    def function(*arguments: Any, kernels: Any) -> Any:
        out, pool, squares = activate_and_decode(*arguments, jnp.bfloat16, kernels=kernels)
        return (out, squares.sum(1)), pool

    name = f"lightning decode: batch {rows}, {heads} heads, from the projections"
    return dataclasses.replace(
        _decode(rows, heads), name=name, arguments=arguments, function=function, in_place=3, peers={}
    )


def _verify(rows: int, width: int, heads: int) -> Case:
    """Then all but the last token are committed."""

    def arguments() -> tuple[jax.Array, ...]:
        *qkv, slopes, pool = _draw(rows * width, rows, heads, jnp.bfloat16)
        return *(x.reshape(rows, width, heads, _DIM) for x in qkv), slopes, pool, jnp.arange(rows, dtype=jnp.int32)

    def function(q: Any, k: Any, v: Any, slopes: Any, pool: Any, row: Any, kernels: Any) -> Any:
        out, pool = jax.lax.optimization_barrier((lightning_verify(q, k, v, slopes, pool, row, kernels=kernels), pool))
        return out, lightning_commit(k, v, slopes, pool, row, row, jnp.full_like(row, width - 1), kernels=kernels)

    return Case(
        name=f"lightning verify: {rows} x {width} tokens, {heads} heads, and their commit",
        arguments=arguments,
        function=function,
        in_place=4,
        bytes=rows * heads * (width * _TOKEN_BYTES + 3 * _STATE_BYTES),
        flops=0,
    )


def _draw(tokens: int, rows: int, heads: int, dtype: DTypeLike) -> tuple[jax.Array, ...]:
    """q, k, v, the slopes of the first layer, and the pool."""
    *keys, pool_key = jax.random.split(jax.random.key(0), 4)
    q, k, v = (jax.random.normal(key, (tokens, heads, _DIM), dtype) for key in keys)
    slopes = 2.0 ** (-8 * jnp.arange(1, heads + 1, dtype=jnp.float32) / heads)
    return q, k, v, slopes, jax.random.normal(pool_key, (rows, heads, _DIM, _DIM), jnp.float32)


def _fla(name: str, q: Any, k: Any, v: Any, slopes: Any, pool: Any, *_: Any) -> Callable[[], object]:
    """The same recurrence over a batch of equal lengths, a pool row each. Its output is 16 bits wide, not 32."""
    from fla.ops import simple_gla

    q, k, v = (x.unflatten(0, (len(pool), -1)) for x in (q, k, v))
    op = getattr(simple_gla, name)
    return functools.partial(op, q, k, v, g_gamma=-slopes, scale=1.0, initial_state=pool, output_final_state=True)
