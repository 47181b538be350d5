"""Sparse against dense attention for one layer of M3: the time of a decode step, and the memory of a prefill chunk.

python benchmarks/sparse_attention.py
"""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import PAGE_SIZE, KVPages, empty_pages, paged_decode, write_pages
from pallas_kernels.sparse import select_blocks, sparse_attention

HEADS, KV_HEADS, DIM = 64, 4, 128
CHUNK = 2048
ROUNDS = 30


def draw(seed: int, tokens: int, heads: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), (tokens, heads, DIM), jnp.bfloat16)


def filled_cache(context: int) -> tuple[KVPages, np.ndarray]:
    """One random sequence on shuffled pages, and its page table."""
    table, positions = np.random.default_rng(0).permutation(context // PAGE_SIZE), np.arange(context)
    cache = empty_pages(len(table), KV_HEADS, DIM, jnp.bfloat16, index_dim=DIM)
    k, v, index_k = draw(0, context, KV_HEADS), draw(1, context, KV_HEADS), draw(2, context, 1)
    return write_pages(cache, k, v, table[positions // PAGE_SIZE], positions, index_k), table[None]


@jax.jit
def sparse(q: jax.Array, index_q: jax.Array, cache: KVPages, *tables: jax.Array) -> jax.Array:
    return sparse_attention(q, cache, select_blocks(index_q, cache, *tables), *tables)


def median_milliseconds(*calls: Callable[[], jax.Array]) -> list[float]:
    """The calls take turns, so that a noisy machine slows them alike. The first round compiles and is dropped."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS + 1):
        for call, record in zip(calls, times, strict=True):
            start = time.perf_counter()
            call().block_until_ready()
            record.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(record[1:]) for record in times]


def measure(context: int) -> str:
    cache, table = filled_cache(context)
    q, index_q, dense = draw(3, CHUNK, HEADS), draw(4, CHUNK, KV_HEADS), jax.jit(paged_decode)
    prefill = sparse.lower(q, index_q, cache, table, *np.array([[0], [CHUNK], [context - CHUNK]])).compile()
    memory = prefill.memory_analysis().temp_size_in_bytes / 2**20

    q, index_q, spans = q[:1], index_q[:1], np.array([[0], [1], [context - 1]])
    dense_ms, sparse_ms = median_milliseconds(
        lambda: dense(q, cache, table, np.array([context])), lambda: sparse(q, index_q, cache, table, *spans)
    )
    return f"| {context:,} | {dense_ms:.2f} | {sparse_ms:.2f} | {sparse_ms / dense_ms:.2f} | {memory:.1f} |"


if __name__ == "__main__":
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Context | Dense decode, ms | Sparse decode, ms | Ratio | Sparse prefill temporaries, MiB |")
    print("|---|---|---|---|---|")
    for context in (4096, 16384, 65536):
        print(measure(context), flush=True)
