"""Sparse decoding and verifying on a CPU's own kernels. A prompt's tokens share their keys, and so go to XLA's dots."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from pallas_kernels.attention.native import attend_causally, reads
from pallas_kernels.attention.packing import Packing, locate_tokens
from pallas_kernels.attention.pages import PAGE_SIZE, Blocks, KVPages, Queries
from pallas_kernels.native.library import call, differentiated_as
from pallas_kernels.sparse import xla

MOST_TOKENS_A_ROW = 8


def select_blocks(index_q: Queries, index_keys: Array, packing: Packing, rule: xla.Rule) -> Blocks:
    if not _are_few(index_q, packing) or index_keys.shape[1:3] != (1, PAGE_SIZE) or not index_keys.size:
        return xla.select_blocks(index_q, index_keys, packing, rule)
    out = jax.ShapeDtypeStruct((*index_q.shape[:2], rule.top_blocks), jnp.int32)
    settings = jax.tree.map(np.int64, rule._asdict())
    places = (x.astype(jnp.int32) for x in locate_tokens(len(index_q), *packing.spans))
    return call(
        "selection", out, *jax.lax.stop_gradient((index_q, index_keys)), packing.page_table, *places, **settings
    )


def sparse_attention(
    q: Queries, cache: KVPages, blocks: Blocks, packing: Packing, block_size: int, dtype: DTypeLike
) -> Queries:
    if not _are_few(q, packing) or not reads(cache) or not cache.keys.size:
        return xla.sparse_attention(q, cache, blocks, packing, block_size, dtype)
    reference = functools.partial(xla.sparse_attention, block_size=block_size)

    def kernel(q: Queries, cache: KVPages, blocks: Blocks, packing: Packing) -> Queries:
        return attend_causally(q, cache, packing, blocks, block_size)

    return differentiated_as(reference, kernel, q, cache, blocks, packing).astype(dtype)


def _are_few(q: Queries, packing: Packing) -> bool:
    return len(q) <= MOST_TOKENS_A_ROW * len(packing.starts)
