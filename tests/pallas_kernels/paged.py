"""Random sequences in a paged cache, and attention over them in float64."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import PAGE_SIZE, KVPages, empty_pages, write_pages
from pallas_kernels.attention.pages import number_format

HEADS, KV_HEADS, DIM = 6, 2, 16


class Contents(NamedTuple):
    k: np.ndarray
    v: np.ndarray
    index_k: np.ndarray


def random_contents(random, totals, dim=DIM, *, kv_heads=KV_HEADS):
    return [
        Contents(*(random.randn(n, heads, dim).astype(np.float32) for heads in (kv_heads, kv_heads, 1))) for n in totals
    ]


def scattered_cache(sequences, dtype=jnp.float32, *, index_dtype=jnp.float32, width=0) -> tuple[KVPages, np.ndarray]:
    """The sequences on shuffled pages, with NaN in every position that they do not fill, and their page table.

    A table is as wide as the longest sequence needs. `width` extends it with pages that do not exist.
    """
    totals, (_, kv_heads, dim) = [len(each.k) for each in sequences], sequences[0].k.shape
    needed = -(-max(totals) // PAGE_SIZE)
    table = np.random.RandomState(0).permutation(len(totals) * needed).reshape(-1, needed)
    cache = empty_pages(table.size, kv_heads, dim, dtype, index_dim=dim, index_dtype=index_dtype)
    table = np.pad(table, ((0, 0), (0, max(width - needed, 0))), constant_values=2**30)
    cache = jax.tree.map(lambda x: np.full(x.shape, np.nan, number_format(x)).view(x.dtype), cache)
    positions = np.concatenate([np.arange(total) for total in totals])
    pages = table[np.repeat(np.arange(len(totals)), totals), positions // PAGE_SIZE]
    k, v, index_k = map(np.concatenate, zip(*sequences, strict=True))
    return jax.jit(write_pages)(cache, k, v, pages, positions, index_k), table


def attention(q, k, v, allowed=None):
    """The last `len(q)` positions of one sequence. `allowed` is a mask [queries, kv_heads, keys]."""
    group = q.shape[1] // k.shape[1]
    k, v = (np.float64(x).repeat(group, 1) for x in (k, v))
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", np.float64(q), k) / q.shape[-1] ** 0.5), len(k) - len(q))
    if allowed is not None:
        weights *= allowed.repeat(group, 1).swapaxes(0, 1)
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def stored_contents(cache, pages, total):
    """The keys and values of one sequence as the cache holds them, after its rounding."""

    def read(stored, scales):
        x = np.asarray(stored).view(number_format(stored)).astype(np.float64)
        x = x if scales is None else x * np.asarray(scales)[..., None]
        return x[pages[np.arange(total) // PAGE_SIZE], :, np.arange(total) % PAGE_SIZE]

    return read(cache.keys, cache.key_scales), read(cache.values, cache.value_scales)
