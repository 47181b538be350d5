"""The public attention ops: their contract, the checks of their arguments, and the choice of implementation."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Float32, Int

from pallas_kernels.attention.packing import Bounds, Packing, PerRow
from pallas_kernels.attention.pages import PAGE_SIZE, WIDE_FORMATS, KVPages, check_pages
from pallas_kernels.attention.selection import (
    implementation,
    select_encoder_kernels,
    select_kernels,
    select_verify_kernels,
)
from pallas_kernels.dispatch import Choice, Kernels


def paged_prefill(
    q: Float[Array, "tokens heads dim"],
    cache: KVPages,
    page_table: Int[Array, "rows pages"],
    starts: PerRow,
    lengths: PerRow,
    context: PerRow,
    *,
    kernels: Kernels = "auto",
) -> Float32[Array, "tokens heads dim"]:
    """Attend causally from packed sequences whose keys and values are already in their pages.

    Row r owns `lengths[r]` tokens from `starts[r]` on, which follow `context[r]` earlier tokens of its sequence. Starts
    ascend. Sequences may be empty and may leave gaps, whose output is zero. Nothing in a gap, an unwritten position or
    an unused entry of the table reaches a result, not even NaN.

    Tables are traced, so their values cannot be refused: tokens past the end of q or of the table are left out, and a
    page outside the cache counts as the nearest one inside.
    """
    _check(q, cache, page_table, starts=starts, lengths=lengths, context=context)
    choice = select_kernels("prefill", kernels, q, cache, page_table)
    return _prefill(q, cache, Packing(page_table, starts, lengths, context), choice)


def paged_decode(
    q: Float[Array, "rows heads dim"],
    cache: KVPages,
    page_table: Int[Array, "rows pages"],
    ends: PerRow,
    *,
    kernels: Kernels = "auto",
    narrow: bool = False,
) -> Float[Array, "rows heads dim"]:
    """Attend from each row's newest token to the first `ends[row]` positions of its pages. A row with none gets zeros.

    Unused memory and values out of range are treated as in `paged_prefill`. The result is float32, or with `narrow` is
    rounded from that to the dtype of `q`.
    """
    _check(q, cache, page_table, ends=ends)
    if len(q) != len(page_table):
        raise ValueError(f"q must have one token for each of the table's {len(page_table)} rows, got {len(q)}")
    choice = select_kernels("decode", kernels, q, cache, page_table)
    return _decode(q, cache, page_table, ends, choice, narrow)


def paged_verify(
    q: Float[Array, "rows width heads dim"],
    cache: KVPages,
    page_table: Int[Array, "rows pages"],
    ends: Int[Array, "rows width"],
    begins: Int[Array, "rows width"] | None = None,
    *,
    kernels: Kernels = "auto",
    narrow: bool = False,
) -> Float[Array, "rows width heads dim"]:
    """`paged_decode` for a few tokens of each row, which share one read of its pages.

    Each sees the positions from its `begins`, or from 0, up to its `ends`. All before a row's last end must be written.
    """
    begins = jnp.zeros_like(ends) if begins is None else begins
    if q.ndim != 4 or not q.shape[:2] == ends.shape == begins.shape or len(q) != len(page_table):
        raise ValueError(
            f"q must be [{len(page_table)} rows, width, heads, dim], and ends and begins [rows, width], "
            f"got {q.shape}, {ends.shape} and {begins.shape}"
        )
    _check(q[:, 0], cache, page_table, ends=ends[:, 0], begins=begins[:, 0])
    return _verify(q, cache, page_table, ends, begins, select_verify_kernels(kernels, q, cache, page_table), narrow)


def encoder_attention(
    q: Float[Array, "heads tokens dim"],
    k: Float[Array, "heads tokens dim"],
    v: Float[Array, "heads tokens dim"],
    length: Int[ArrayLike, ""],
    *,
    kernels: Kernels = "auto",
) -> Float32[Array, "heads tokens dim"]:
    """Attend from each of the first `length` tokens to all of them. The rest are padding, which costs nothing.

    Padding's output is zero, and nothing in it reaches a result, not even NaN.
    """
    if q.ndim != 3 or not q.size or not q.shape == k.shape == v.shape or jnp.ndim(length):
        raise ValueError(
            f"q, k and v must be [heads, tokens, dim] and length one number, got {q.shape, k.shape, v.shape}"
        )
    if q.dtype not in WIDE_FORMATS or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must all be float32, bfloat16 or float16, got {q.dtype, k.dtype, v.dtype}")
    return _encoder(q, k, v, length, select_encoder_kernels(kernels, q))


@functools.partial(jax.jit, static_argnames="choice")
def _encoder(q: Array, k: Array, v: Array, length: Array, choice: Choice) -> Array:
    length = jnp.clip(length, 0, q.shape[1]).astype(jnp.int32)
    return jnp.where(
        jnp.arange(q.shape[1])[:, None] < length, implementation(choice).encoder_attention(q, k, v, length), 0
    )


@functools.partial(jax.jit, static_argnames="choice")
def _prefill(q: Array, cache: KVPages, packing: Packing, choice: Choice) -> Array:
    return implementation(choice).paged_prefill(q, cache, packing.within_bounds(len(q)))


@functools.partial(jax.jit, static_argnames=("choice", "narrow"))
def _decode(q: Array, cache: KVPages, page_table: Array, ends: Array, choice: Choice, narrow: bool) -> Array:
    ends = jnp.clip(ends.astype(jnp.int32), 0, page_table.shape[1] * PAGE_SIZE)
    dtype = q.dtype if narrow else jnp.float32
    return implementation(choice).paged_decode(q, cache, page_table.astype(jnp.int32), ends, dtype)


@functools.partial(jax.jit, static_argnames=("choice", "narrow"))
def _verify(
    q: Array, cache: KVPages, page_table: Array, ends: Array, begins: Array, choice: Choice, narrow: bool
) -> Array:
    ends = jnp.clip(ends.astype(jnp.int32), 0, page_table.shape[1] * PAGE_SIZE)
    bounds, dtype = Bounds(jnp.maximum(begins.astype(jnp.int32), 0), ends), q.dtype if narrow else jnp.float32
    return implementation(choice).paged_verify(q, cache, page_table.astype(jnp.int32), bounds, dtype)


def _check(q: Array, cache: KVPages, page_table: Array, **columns: Array) -> None:
    check_pages(cache)
    if not cache.keys.size:
        raise ValueError(f"the cache must not be empty, got pages of shape {cache.keys.shape}")
    _, kv_heads, _, dim = cache.keys.shape
    if q.ndim != 3 or not q.size or q.shape[1] % kv_heads or q.shape[2] != dim:
        raise ValueError(f"q must be a non-empty [tokens, a multiple of {kv_heads} heads, {dim}], got {q.shape}")
    if q.dtype not in WIDE_FORMATS:
        raise ValueError(f"q must be float32, bfloat16 or float16, got {q.dtype}")
    if page_table.ndim != 2 or not page_table.size:
        raise ValueError(f"page_table must be a non-empty [rows, pages], got {page_table.shape}")
    for name, column in columns.items():
        if column.shape != page_table.shape[:1]:
            raise ValueError(f"{name} must have shape ({len(page_table)},), one for each row, got {column.shape}")
    for name, table in {"page_table": page_table, **columns}.items():
        if not jnp.issubdtype(table.dtype, jnp.integer):
            raise ValueError(f"{name} must hold integers, got {table.dtype}")
