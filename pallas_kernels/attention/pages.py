"""The paged KV cache of one layer."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.compat import WIDENS_BFLOAT16

PAGE_SIZE = 128


class KVPages(NamedTuple):
    """Positions that no sequence has written may hold anything, NaN included."""

    keys: Shaped[Array, "pages kv_heads page_size dim"]
    values: Shaped[Array, "pages kv_heads page_size dim"]

    @property
    def dtype(self) -> jnp.dtype:
        """The number format of the keys and values."""
        return jnp.dtype(jnp.bfloat16 if self.keys.dtype == jnp.uint16 else self.keys.dtype)


def storage_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype of pages that hold `dtype`: itself, except where each write to bfloat16 would copy the cache."""
    return jnp.dtype(jnp.uint16 if WIDENS_BFLOAT16 and jnp.dtype(dtype) == jnp.bfloat16 else dtype)


def write_pages(
    cache: KVPages,
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads dim"],
    pages: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
) -> KVPages:
    """Store each token in its page. A token whose page is negative is dropped."""

    def write(stored: Array, new: Array) -> Array:
        new = lax.bitcast_convert_type(new.astype(cache.dtype), stored.dtype)
        return stored.at[pages, :, positions % PAGE_SIZE].set(new, mode="drop", wrap_negative_indices=False)

    return KVPages(write(cache.keys, k), write(cache.values, v))


def read_pages(
    cache: KVPages, pages: Int[Array, "rows count"]
) -> tuple[Float[Array, "rows kv_heads keys dim"], Float[Array, "rows kv_heads keys dim"]]:
    """The keys and values of each row's pages, end to end."""

    def read(stored: Array) -> Array:
        found = lax.bitcast_convert_type(stored.at[pages].get(mode="clip"), cache.dtype)
        rows, count, heads, size, dim = found.shape
        return found.swapaxes(1, 2).reshape(rows, heads, count * size, dim)

    return read(cache.keys), read(cache.values)
