"""Lightning attention as Mosaic GPU kernels for Hopper."""

from pallas_kernels.lightning.hopper.decode_kernel import activate_and_decode, decode
from pallas_kernels.lightning.hopper.prefill_kernels import prefill

__all__ = ["activate_and_decode", "decode", "prefill"]
