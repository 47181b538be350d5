"""The paged KV cache, and causal softmax attention with grouped queries."""

from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, empty_pages, write_pages

__all__ = ["PAGE_SIZE", "KVPages", "empty_pages", "write_pages"]
