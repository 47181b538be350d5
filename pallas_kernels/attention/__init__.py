"""The paged KV cache, causal softmax attention with grouped queries, and a vision tower's attention."""

from pallas_kernels.attention.ops import encoder_attention, paged_decode, paged_prefill, paged_verify
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, empty_pages, write_pages

__all__ = [
    "PAGE_SIZE",
    "KVPages",
    "empty_pages",
    "encoder_attention",
    "paged_decode",
    "paged_prefill",
    "paged_verify",
    "write_pages",
]
