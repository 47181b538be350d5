"""Paged attention as Mosaic GPU kernels for Hopper."""

from pallas_kernels.attention.hopper.decode_kernels import paged_decode

__all__ = ["paged_decode"]
