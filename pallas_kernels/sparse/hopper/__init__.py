"""Sparse attention as Mosaic GPU kernels for Hopper. With a row for every token, both ops take it that they decode."""

from jax.typing import DTypeLike

from pallas_kernels.attention.packing import Packing
from pallas_kernels.attention.pages import PAGE_SIZE, Blocks, KVPages, Queries
from pallas_kernels.sparse.hopper.decode_kernel import attend_by_token
from pallas_kernels.sparse.hopper.prefill_kernel import attend_by_page
from pallas_kernels.sparse.hopper.select_kernels import select_blocks

__all__ = ["select_blocks", "sparse_attention"]


def sparse_attention(
    q: Queries, cache: KVPages, blocks: Blocks, packing: Packing, block_size: int, dtype: DTypeLike = "float32"
) -> Queries:
    assert block_size == PAGE_SIZE
    if len(q) <= len(packing.starts):
        return attend_by_token(q, cache, blocks, packing, dtype)
    return attend_by_page(q, cache, blocks, packing).astype(dtype)
