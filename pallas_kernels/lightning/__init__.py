"""Lightning attention: `state = exp(-slope) * state + outer(k, v); out = q @ state`, with states kept in a pool."""

from pallas_kernels.lightning.ops import activate_and_decode, lightning_decode, lightning_prefill
from pallas_kernels.lightning.selection import select_kernels
from pallas_kernels.lightning.verifying import lightning_commit, lightning_verify
from pallas_kernels.lightning.xla import activate

__all__ = [
    "activate",
    "activate_and_decode",
    "lightning_commit",
    "lightning_decode",
    "lightning_prefill",
    "lightning_verify",
    "select_kernels",
]
