"""Block-sparse attention over the paged cache: choose each query's blocks, then attend to those alone."""

from pallas_kernels.sparse.ops import select_blocks, sparse_attention

__all__ = ["select_blocks", "sparse_attention"]
