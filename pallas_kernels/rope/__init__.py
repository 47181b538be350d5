"""From a layer's projections to attention's inputs: the QK norm, RoPE, and the write to the cache."""

from pallas_kernels.rope.ops import rotate_and_cache
from pallas_kernels.rope.xla import HeadLayout, Norms, rotate_heads

__all__ = ["HeadLayout", "Norms", "rotate_and_cache", "rotate_heads"]
