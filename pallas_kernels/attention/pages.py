"""The paged KV cache of one layer.

An FP8 cache has no format setting that could disagree with its bytes: the arrays' dtype is the format's only record,
values enter and leave by arithmetic conversion, and pages of plain bytes are refused.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, Shaped

from pallas_kernels.common.compat import UPCASTS_BFLOAT16, cpu_product_dtype, pin_to_loop, set_in_pages
from pallas_kernels.dispatch import with_cpu_form

PAGE_SIZE = 128
LEAST_SCALE = 2.0**-100
FP8_FORMATS = tuple(map(jnp.dtype, (jnp.float8_e4m3fn, jnp.float8_e4m3fnuz, jnp.float8_e5m2)))
WIDE_FORMATS = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))

Queries = Float[Array, "tokens heads dim"]
Blocks = Int[Array, "tokens kv_heads chosen"]


class KVPages(NamedTuple):
    """All that a token leaves in a layer lies in one page. Unwritten positions may hold anything, NaN included."""

    keys: Shaped[Array, "pages kv_heads page_size dim"]
    values: Shaped[Array, "pages kv_heads page_size dim"]
    key_scales: Float32[Array, "pages kv_heads page_size"] | None = None
    """With FP8 pages, what each stored key is multiplied by."""
    value_scales: Float32[Array, "pages kv_heads page_size"] | None = None
    index_keys: Shaped[Array, "pages 1 page_size index_dim"] | None = None
    """In a sparse layer, the keys by which blocks are chosen. They are never FP8."""

    @property
    def dtype(self) -> jnp.dtype:
        """The number format of the keys and values."""
        return number_format(self.keys)


def number_format(stored: Array) -> jnp.dtype:
    return jnp.dtype(jnp.bfloat16 if UPCASTS_BFLOAT16 and stored.dtype == jnp.uint16 else stored.dtype)


def storage_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype of pages that hold `dtype`: itself, except where each write to bfloat16 would copy the cache."""
    return jnp.dtype(jnp.uint16 if UPCASTS_BFLOAT16 and jnp.dtype(dtype) == jnp.bfloat16 else dtype)


def empty_pages(
    pages: int, kv_heads: int, dim: int, dtype: DTypeLike, *, index_dim: int = 0, index_dtype: DTypeLike = jnp.bfloat16
) -> KVPages:
    """A cache of zeros, with scales if `dtype` is an FP8 format, and with index keys if `index_dim` is given."""
    tokens, scaled = (pages, kv_heads, PAGE_SIZE), jnp.dtype(dtype) in FP8_FORMATS
    cache = KVPages(
        keys=jnp.zeros((*tokens, dim), storage_dtype(dtype)),
        values=jnp.zeros((*tokens, dim), storage_dtype(dtype)),
        key_scales=jnp.zeros(tokens, jnp.float32) if scaled else None,
        value_scales=jnp.zeros(tokens, jnp.float32) if scaled else None,
        index_keys=jnp.zeros((pages, 1, PAGE_SIZE, index_dim), storage_dtype(index_dtype)) if index_dim else None,
    )
    check_pages(cache)
    return cache


def check_pages(cache: KVPages) -> None:
    if cache.keys.dtype != cache.values.dtype or cache.dtype not in FP8_FORMATS + WIDE_FORMATS:
        raise ValueError(
            f"keys and values must share one of the dtypes {', '.join(map(str, FP8_FORMATS + WIDE_FORMATS))}, "
            f"got {cache.keys.dtype} and {cache.values.dtype}. Plain bytes do not say which FP8 format they hold."
        )
    if cache.keys.ndim != 4 or cache.keys.shape[2] != PAGE_SIZE or cache.values.shape != cache.keys.shape:
        raise ValueError(
            f"keys and values must both be [pages, kv_heads, {PAGE_SIZE}, dim], "
            f"got {cache.keys.shape} and {cache.values.shape}"
        )
    for scales in (cache.key_scales, cache.value_scales):
        if (scales is not None) != (cache.dtype in FP8_FORMATS):
            raise ValueError(f"FP8 pages need key and value scales, and others have none; these are {cache.dtype}")
    if cache.index_keys is not None and number_format(cache.index_keys) not in WIDE_FORMATS:
        raise ValueError(f"index keys must have 16 or 32 bits, got {cache.index_keys.dtype}")


def write_pages(
    cache: KVPages,
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads dim"],
    pages: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
    index_k: Float[Array, "tokens 1 index_dim"] | None = None,
) -> KVPages:
    """Store each token in its page, at its position modulo the page size. A token whose page is negative is dropped."""
    check_pages(cache)
    if (index_k is None) != (cache.index_keys is None):
        raise ValueError("index_k must be given exactly when the cache has index keys")
    if any(x.dtype not in WIDE_FORMATS for x in (k, v)):
        raise ValueError(
            f"k and v must have 16 or 32 bits, since the cache quantizes them itself; got {k.dtype} and {v.dtype}"
        )

    def write(stored: Any, new: Any) -> Any:
        if stored is None:
            return None
        new = lax.bitcast_convert_type(jnp.asarray(new).astype(number_format(stored)), stored.dtype)
        return set_in_pages(stored, jnp.asarray(pages), jnp.asarray(positions) % PAGE_SIZE, new)

    k_scales = v_scales = None
    if cache.dtype in FP8_FORMATS:
        (k, k_scales), (v, v_scales) = _fit_range(k, cache.dtype), _fit_range(v, cache.dtype)
    return KVPages(*map(write, cache, (k, v, k_scales, v_scales, index_k)))


def copy_page(cache: KVPages, source: Int[Array, ""], target: Int[Array, ""]) -> KVPages:
    def copy(stored: Array) -> Array:
        return set_in_pages(stored, jnp.full(PAGE_SIZE, target), jnp.arange(PAGE_SIZE), stored[source].swapaxes(0, 1))

    return jax.tree.map(copy, cache)


def _fit_range(
    x: Float[Array, "*rows dim"], dtype: jnp.dtype
) -> tuple[Float32[Array, "*rows dim"], Float32[Array, "*rows"]]:
    """Scale each row to span the format's range. The clip matters: one step past it, a cast gives NaN on a CPU."""
    x, limit = jnp.asarray(x, jnp.float32), float(jnp.finfo(dtype).max)
    scales = jnp.maximum(jnp.abs(x).max(-1) / limit, LEAST_SCALE)
    return jnp.clip(x / scales[..., None], -limit, limit), scales


def gather(stored: Array, index: tuple[Any, ...], step: Int[Array, ""], block_size: int = PAGE_SIZE) -> Array:
    """In step `step` of a loop: `stored[index]`, with the pages seen as [pages, heads, blocks, block_size, ...]."""
    blocks = pin_to_loop(stored, step).reshape(*stored.shape[:2], -1, block_size, *stored.shape[3:])
    found = blocks.at[index].get(mode="clip", wrap_negative_indices=False)
    return lax.bitcast_convert_type(found, number_format(stored))


def read_blocks(
    cache: KVPages, index: tuple[Any, ...], step: Int[Array, ""], dtype: DTypeLike, block_size: int = PAGE_SIZE
) -> tuple[Float[Array, "... block_size dim"], Float[Array, "... block_size dim"]]:
    """The keys and values that `gather` finds, as ordinary numbers in `dtype`."""

    def read(stored: Array, scales: Array | None) -> Array:
        found = gather(stored, index, step, block_size)
        if scales is not None:
            found = found.astype(jnp.float32) * gather(scales, index, step, block_size)[..., None]
        return found.astype(dtype)

    return read(cache.keys, cache.key_scales), read(cache.values, cache.value_scales)


def _common_dtype(q: Array, stored: Array) -> jnp.dtype:
    """The dtype in which queries meet cached keys: wide enough for both, with FP8 as the queries."""
    return q.dtype if stored.dtype in FP8_FORMATS else jnp.promote_types(q.dtype, number_format(stored))


def _cpu_dtype(q: Array, stored: Array) -> jnp.dtype:
    return cpu_product_dtype(jnp.float32 if stored.dtype in FP8_FORMATS else _common_dtype(q, stored))


product_dtype = with_cpu_form(_cpu_dtype)(_common_dtype)
