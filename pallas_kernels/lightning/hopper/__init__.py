"""Lightning attention as Mosaic GPU kernels for Hopper."""

from pallas_kernels.lightning.hopper.decode_kernel import decode
from pallas_kernels.lightning.hopper.prefill_kernels import prefill

__all__ = ["decode", "prefill"]
