"""Paged attention on a CPU's own kernel, which reads the pages where they lie."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention import xla
from pallas_kernels.attention.packing import Bounds, Packing, PerRow, locate_tokens
from pallas_kernels.attention.pages import PAGE_SIZE, WIDE_FORMATS, Blocks, KVPages, Queries, product_dtype
from pallas_kernels.attention.xla import encoder_attention
from pallas_kernels.native.library import call, differentiated_as

__all__ = ["encoder_attention", "paged_decode", "paged_prefill", "paged_verify"]


def paged_prefill(q: Queries, cache: KVPages, packing: Packing) -> Float32[Array, "tokens heads dim"]:
    """XLA's dots can use a CPU's bfloat16 product, which the kernel cannot."""
    if not reads(cache) or product_dtype(q, cache.keys) == jnp.bfloat16:
        return xla.paged_prefill(q, cache, packing)
    return differentiated_as(xla.paged_prefill, attend_causally, q, cache, packing)


def paged_decode(q: Queries, cache: KVPages, page_table: Array, ends: PerRow, dtype: DTypeLike) -> Queries:
    return paged_verify(q[:, None], cache, page_table, Bounds.up_to(ends[:, None]), dtype)[:, 0]


def paged_verify(
    q: Float[Array, "rows width heads dim"], cache: KVPages, page_table: Array, bounds: Bounds, dtype: DTypeLike
) -> Float[Array, "rows width heads dim"]:
    if not reads(cache):
        return xla.paged_verify(q, cache, page_table, bounds, dtype)
    return differentiated_as(xla.paged_verify, _attend_by_row, q, cache, page_table, bounds).astype(dtype)


def reads(cache: KVPages) -> bool:
    if cache.dtype == jnp.float8_e4m3fn:
        scales = cache.key_scales, cache.value_scales
        return all(x is not None and (x.shape, x.dtype) == (cache.keys.shape[:3], jnp.float32) for x in scales)
    return cache.dtype in WIDE_FORMATS


def attend_causally(
    q: Queries, cache: KVPages, packing: Packing, blocks: Blocks | None = None, block_size: int = PAGE_SIZE
) -> Float32[Array, "tokens heads dim"]:
    rows, positions = (x.astype(jnp.int32) for x in locate_tokens(len(q), *packing.spans))
    return _attend(q, cache, packing.page_table, rows, Bounds.up_to(positions + 1), blocks, block_size)


def _attend_by_row(
    q: Array, cache: KVPages, page_table: Array, bounds: Bounds
) -> Float32[Array, "rows width heads dim"]:
    rows = jnp.arange(len(q), dtype=jnp.int32).repeat(q.shape[1])
    return _attend(q.reshape(-1, *q.shape[2:]), cache, page_table, rows, bounds).reshape(q.shape)


def _attend(
    q: Queries,
    cache: KVPages,
    page_table: Int32[Array, "rows pages"],
    rows: Int32[Array, " tokens"],
    bounds: Bounds,
    blocks: Blocks | None = None,
    block_size: int = PAGE_SIZE,
) -> Float32[Array, "tokens heads dim"]:
    """Each token's row and bounds must lie within the table."""
    arrays = q, *cache[:4], page_table, rows, *bounds, blocks
    return call("attention", jax.ShapeDtypeStruct(q.shape, jnp.float32), *arrays, block_size=np.int64(block_size))
