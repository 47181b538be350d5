"""Softmax attention as Mosaic GPU kernels for Hopper."""

from pallas_kernels.attention.hopper.decode_kernels import paged_decode, paged_verify
from pallas_kernels.attention.hopper.encoder_kernel import encoder_attention
from pallas_kernels.attention.hopper.prefill_kernel import paged_prefill

__all__ = ["encoder_attention", "paged_decode", "paged_prefill", "paged_verify"]
