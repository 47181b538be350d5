"""The paged KV cache, and causal softmax attention with grouped queries."""

from pallas_kernels.attention.ops import paged_decode, paged_prefill, paged_verify
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, empty_pages, write_pages

__all__ = ["PAGE_SIZE", "KVPages", "empty_pages", "paged_decode", "paged_prefill", "paged_verify", "write_pages"]
