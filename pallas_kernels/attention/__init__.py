"""Causal softmax attention with grouped queries, over a paged cache or over whole sequences."""
