"""Lightning attention: `state = exp(-slope) * state + outer(k, v); out = q @ state`, with states kept in a pool."""

from pallas_kernels.lightning.ops import lightning_decode, lightning_prefill
from pallas_kernels.lightning.selection import select_kernels

__all__ = ["lightning_decode", "lightning_prefill", "select_kernels"]
