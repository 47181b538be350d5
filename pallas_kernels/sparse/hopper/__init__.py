"""Sparse attention as Mosaic GPU kernels for Hopper. With a row for every token, both ops take it that they decode."""

from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention.packing import PerRow
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages
from pallas_kernels.sparse.hopper.decode_kernel import attend_by_token
from pallas_kernels.sparse.hopper.prefill_kernel import attend_by_page
from pallas_kernels.sparse.hopper.select_kernels import select_blocks

__all__ = ["select_blocks", "sparse_attention"]


def sparse_attention(
    q: Float[Array, "tokens heads dim"],
    cache: KVPages,
    blocks: Int32[Array, "tokens kv_heads chosen"],
    page_table: Int32[Array, "rows pages"],
    starts: PerRow,
    lengths: PerRow,
    context: PerRow,
    block_size: int,
) -> Float32[Array, "tokens heads dim"]:
    assert block_size == PAGE_SIZE
    attend = attend_by_token if len(q) <= len(starts) else attend_by_page
    return attend(q, cache, blocks, page_table, starts, lengths, context)
