"""Lightning attention as Mosaic GPU kernels for Hopper."""

from pallas_kernels.lightning.hopper.decode_kernel import activate_and_decode, decode
from pallas_kernels.lightning.hopper.prefill_kernels import prefill
from pallas_kernels.lightning.hopper.verify_kernel import commit, verify

__all__ = ["activate_and_decode", "commit", "decode", "prefill", "verify"]
