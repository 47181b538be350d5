"""The QK norm, RoPE and the cache write. M2's norm spans all heads, M3's is for each, and M1 has none."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.gpu_check.case import Case
from benchmarks.gpu_check.cases.attention import describe, position_bytes, variant
from pallas_kernels.attention import PAGE_SIZE, KVPages, empty_pages
from pallas_kernels.rope import HeadLayout, Norms, rotate_and_cache

_DIM = 128


def tiny() -> list[Case]:
    return [_case("M2", 2, (2, 1)), _case("M3", 2, (1, 1), jnp.float8_e4m3fn)]


def released() -> list[Case]:
    return [_case("M2", 32, (48, 8)), _case("M3", 32, (64, 4))]


def shards() -> list[Case]:
    return [
        _case("M2", 64, (6, 1), jnp.float8_e4m3fn),
        _case("M1", 8, (8, 1)),
        _case("M3", 128, (8, 1), jnp.float8_e5m2),
    ]


def _case(model: str, tokens: int, heads: tuple[int, int], stored: DTypeLike = jnp.bfloat16) -> Case:
    layout = HeadLayout(*heads, _DIM, _DIM * (model == "M3"), 64, 5e6, 1e-6, float(model == "M3"), "bfloat16")
    count = sum(each for each, _ in layout.shapes)

    def arguments() -> tuple[Any, ...]:
        projected = jax.random.normal(jax.random.key(0), (tokens, count * _DIM))
        weight, token = functools.partial(jax.random.uniform, jax.random.key(1), minval=0.5), jnp.arange(tokens)
        norms = Norms(*[weight((_DIM,))] * 4) if model == "M3" else Norms()
        if model == "M2":
            squares = jnp.square(projected.reshape(tokens, count, _DIM)).sum(-1)
            norms = Norms(weight((heads[0] * _DIM,)), weight((heads[1] * _DIM,)), squares=squares)
        cache = empty_pages(tokens, heads[1], _DIM, stored, index_dim=layout.index_dim, index_dtype=jnp.bfloat16)
        return projected, cache, token, token * (PAGE_SIZE + 1), norms

    def function(projected: jax.Array, cache: KVPages, *rest: Any, kernels: Any) -> Any:
        return rotate_and_cache(projected, cache, *rest, layout, kernels=kernels)

    return Case(
        name=f"norm, RoPE and cache write: {model}, {tokens} tokens, {describe(heads, stored, jnp.bfloat16)}",
        arguments=arguments,
        function=function,
        variant=variant(stored),
        in_place=1,
        bytes=tokens * (4 * count * _DIM + 2 * heads[0] * _DIM + heads[1] * position_bytes(stored)),
        flops=0,
        # A value that lies between two FP8 codes may go to either.
        tolerance=0.02 if variant(stored) else 0.005,
    )
