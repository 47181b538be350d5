"""Which implementation of each attention op runs."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels import dispatch
from pallas_kernels.attention.packing import Bounds, Packing
from pallas_kernels.attention.pages import PAGE_SIZE, WIDE_FORMATS, KVPages, empty_pages, write_pages
from pallas_kernels.attention.tiles import HEAD_DIM, MAX_GROUP
from pallas_kernels.checking import Check
from pallas_kernels.common.random_steps import MOST_PAGES, normal, random_spans, step_size
from pallas_kernels.dispatch import Choice, Kernels

Phase = Literal["prefill", "decode"]
implementation = functools.partial(dispatch.implementation, __package__)


def select_kernels(phase: Phase, kernels: Kernels, q: Array, cache: KVPages, page_table: Array) -> Choice:
    check = Check(f"paged {phase}", _sample, (phase, *head_shapes(q, cache)), step_size(len(q), *page_table.shape))
    return dispatch.select(check, kernels, heads_obstacle(q, cache))


def select_verify_kernels(kernels: Kernels, q: Array, cache: KVPages, page_table: Array) -> Choice:
    shapes, size = (q.shape[1], *head_shapes(q[:, 0], cache)), step_size(len(q), *page_table.shape)[1:]
    return dispatch.select(Check("paged verify", _verify_sample, shapes, size), kernels, heads_obstacle(q[:, 0], cache))


def select_encoder_kernels(kernels: Kernels, q: Array) -> Choice:
    (heads, tokens, dim), obstacle = q.shape, None
    if q.dtype == jnp.float32:
        obstacle = "the kernel does not multiply float32"
    elif tokens % PAGE_SIZE or dim > HEAD_DIM:
        obstacle = f"the kernel needs a multiple of {PAGE_SIZE} tokens, and up to {HEAD_DIM} channels, not {q.shape}"
    check = Check("encoder attention", _encoder_sample, (heads, dim, q.dtype.name), step_size(tokens)[:1])
    return dispatch.select(check, kernels, obstacle)


def head_shapes(q: Array, cache: KVPages) -> tuple[int, int, str, str]:
    """Query heads, KV heads, and the dtype of each."""
    return q.shape[1], cache.keys.shape[1], q.dtype.name, cache.dtype.name


def heads_obstacle(q: Array, cache: KVPages) -> str | None:
    """Why no kernel, dense or sparse, can attend from such queries to such a cache."""
    dim, group, dtype, stored = q.shape[2], q.shape[1] // cache.keys.shape[1], jnp.dtype(q.dtype), cache.dtype
    if dim != HEAD_DIM:
        return f"the kernels need heads {HEAD_DIM} wide, not {dim}"
    if group > MAX_GROUP:
        return f"the kernels take at most {MAX_GROUP} query heads for each KV head, not {group}"
    if jnp.float32 in (dtype, stored):
        return f"the kernels do not multiply float32, and these are {dtype} queries and a {stored} cache"
    if stored == jnp.float8_e4m3fnuz:
        return "Hopper has no float8_e4m3fnuz, which is AMD's format; its own are float8_e4m3fn and float8_e5m2"
    if stored in WIDE_FORMATS and stored != dtype:
        return f"the kernels need a 16-bit cache to have the queries' dtype, {dtype}, not {stored}"
    return None


def random_tables(tokens: int, rows: int, width: int) -> Packing:
    """Into `random_cache`. The first row ends in its last page."""
    rng, (starts, lengths) = np.random.default_rng(0), random_spans(tokens, rows)
    lengths = np.minimum(lengths, width * PAGE_SIZE)
    room = width * PAGE_SIZE - lengths
    context = np.array([max(room[0] - 20, 0), *rng.integers(0, np.minimum(room[1:], 5 * PAGE_SIZE) + 1)], np.int32)
    table = rng.permutation(rows * width).reshape(rows, width) % MOST_PAGES
    return Packing(*map(jnp.asarray, (table.astype(np.int32), starts, lengths, context * (lengths > 0))))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def random_cache(entries: int, kv_heads: int, dtype: str, stored: str) -> KVPages:
    """Full pages, for a table with this many entries."""
    pages = min(entries, MOST_PAGES)
    (k, v), positions = normal(1, (2, pages * PAGE_SIZE, kv_heads, HEAD_DIM), dtype), jnp.arange(pages * PAGE_SIZE)
    return write_pages(empty_pages(pages, kv_heads, HEAD_DIM, stored), k, v, positions // PAGE_SIZE, positions)


def _sample(
    choice: Choice, phase: Phase, heads: int, kv_heads: int, dtype: str, stored: str, tokens: int, rows: int, width: int
) -> list[Array]:
    ops, packing = implementation(choice), random_tables(tokens, rows, width)
    q, cache = normal(0, (tokens, heads, HEAD_DIM), dtype), random_cache(rows * width, kv_heads, dtype, stored)
    if phase == "decode":
        return [jax.jit(ops.paged_decode)(q, cache, packing.page_table, packing.context + packing.lengths)]
    return [jax.jit(ops.paged_prefill)(q, cache, packing)]


def _verify_sample(
    choice: Choice, tokens: int, heads: int, kv_heads: int, dtype: str, stored: str, rows: int, width: int
) -> list[Array]:
    """Every other row has a window."""
    page_table, _, lengths, context = random_tables(rows, rows, width)
    q, cache = normal(0, (rows, tokens, heads, HEAD_DIM), dtype), random_cache(rows * width, kv_heads, dtype, stored)
    ends = np.maximum(np.asarray(context + lengths)[:, None] - np.arange(tokens, dtype=np.int32)[::-1], 0)
    begins = np.maximum(ends - 200, 0) * (np.arange(rows, dtype=np.int32)[:, None] % 2)
    return [
        jax.jit(implementation(choice).paged_verify)(q, cache, page_table, Bounds(*map(jnp.asarray, (begins, ends))))
    ]


def _encoder_sample(choice: Choice, heads: int, dim: int, dtype: str, tokens: int) -> list[Array]:
    length, (q, k, v) = tokens - tokens // 3, normal(0, (3, heads, tokens, dim), dtype)
    return [jax.jit(implementation(choice).encoder_attention)(q, k, v, np.int32(length))[:, :length]]
