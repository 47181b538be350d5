"""What each rule costs at the released sizes, and how many released heads need the first."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_dtypes import bfloat16

from minimax_jax.runtime import format_bytes
from minimax_jax.verify.checks.slopes import count_frozen, exact_slopes
from pallas_kernels.matmul.dense import einsum

HEADS, DIM, HIDDEN, VOCABULARY, DEPTH = 64, 128, 6144, 200_064, 80
LIGHTNING_LAYERS = [layer for layer in range(DEPTH) if layer % 8 != 7]
M2_LAYERS, M2_HIDDEN, M2_EXPERTS = 62, 3072, 256
ROWS, DEVICES, ROUNDS = 8, 8, 31


def frozen_heads() -> tuple[int, int, int]:
    """Those that stop decaying with exact slopes, those that do when every step of a slope is rounded, and all."""
    exact = exact_slopes(HEADS, LIGHTNING_LAYERS, DEPTH)

    def rounded(x: Any) -> np.ndarray:
        return np.asarray(x, np.float64).astype(bfloat16).astype(np.float64)

    per_head = rounded(rounded(2 ** (-8 / HEADS)) ** np.arange(1, HEADS + 1))
    per_layer = rounded([1 - layer / (DEPTH - 1) + 1e-5 for layer in LIGHTNING_LAYERS])
    return count_frozen(exact), count_frozen(rounded(np.outer(per_layer, per_head))), exact.size


def costs() -> Iterator[tuple[str, ...]]:
    """For each rule: the memory that it adds, and the CPU time of the one op that it governs, kept and broken."""
    wide, narrow, heads = jnp.float32, jnp.bfloat16, len(LIGHTNING_LAYERS) * HEADS

    def advance(decay: Array, state: Array, k: Array, v: Array) -> Array:
        return (decay.astype(wide) * state + k.astype(wide) * v).astype(state.dtype)

    def recurrence(decay: Any, state: Any) -> Callable[[], Array]:
        k = _draw((ROWS, HEADS, DIM, 1), narrow)
        return _ready(advance, _draw((HEADS, 1, 1), decay), _draw((ROWS, HEADS, DIM, DIM), state), k, k.swapaxes(2, 3))

    def product(shape: tuple[int, int], operands: Any, result: Any) -> Callable[[], Array]:
        x, weight = _draw((ROWS, shape[1]), operands), _draw(shape, operands)
        return _ready(lambda x, weight: einsum("mk,nk->mn", x, weight).astype(result), x, weight)

    def dequantizing(read_as: Any) -> Callable[[], Array]:
        stored = _draw((4096, 8, DIM), jnp.float8_e4m3fnuz)
        return _ready(lambda x: jax.lax.bitcast_convert_type(x, read_as).astype(narrow), stored)

    head, router = (VOCABULARY // DEVICES, HIDDEN), (M2_EXPERTS, M2_HIDDEN)
    yield "decay", format_bytes(2 * heads), *_time(recurrence(wide, wide), recurrence(narrow, wide))
    states = f"{format_bytes(2 * heads * DIM * DIM)} a sequence"
    yield "state", states, *_time(recurrence(wide, wide), recurrence(wide, narrow))
    logits = f"{format_bytes(2 * VOCABULARY)} a sequence"
    yield "head", logits, *_time(product(head, narrow, wide), product(head, narrow, narrow))
    routers = format_bytes(2 * M2_LAYERS * M2_EXPERTS * (M2_HIDDEN + 1))
    yield "router", routers, *_time(product(router, wide, wide), product(router, narrow, narrow))
    yield "FP8 format", "none", *_time(dequantizing(jnp.float8_e4m3fnuz), dequantizing(jnp.float8_e4m3fn))


def _draw(shape: tuple[int, ...], dtype: Any) -> Array:
    """Only the last axis is random, which makes a large array quickly and costs the same to use."""
    return jnp.broadcast_to(jnp.asarray(np.random.RandomState(0).uniform(0.5, 1, shape[-1]), dtype), shape)


def _ready(function: Callable[..., Array], *arguments: Array) -> Callable[[], Array]:
    compiled = jax.jit(function).lower(*arguments).compile()
    return lambda: compiled(*arguments).block_until_ready()


def _time(*ops: Callable[[], Array]) -> list[str]:
    """Median CPU time over all threads. The ops take turns, so that they meet the same disturbances."""
    seconds: list[list[float]] = [[] for _ in ops]
    for _ in range(ROUNDS):
        for op, taken in zip(ops, seconds, strict=True):
            start = time.process_time()
            op()
            taken.append(time.process_time() - start)
    return [f"{1000 * statistics.median(taken):.3g} ms" for taken in seconds]
