"""Every threshold, with its reason. `docs/verify.md` sets them beside what sound runs measure."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.typing import DTypeLike


@dataclass(frozen=True)
class Tolerance:
    error: float
    """For the median relative error of a window's logits, and of each layer's output."""
    kl: float
    """For the mean KL divergence, which notices damage to fewer than half of the tokens."""
    routing: float
    blocks: float
    """For the shares of experts and of blocks that a run would have chosen otherwise. Near ties flip in any run."""


# By the bits of mantissa in the coarsest format that the settings use. The limits for 7 and 3 bits are at least three
# times what sound small models show, and the others are set around them. Finer faults are left to the direct checks.
_TOLERANCES = {
    23: Tolerance(error=1e-4, kl=1e-3, routing=0.01, blocks=0.01),
    10: Tolerance(error=0.005, kl=1e-3, routing=0.01, blocks=0.02),
    7: Tolerance(error=0.025, kl=0.005, routing=0.05, blocks=0.08),
    3: Tolerance(error=0.15, kl=0.05, routing=0.15, blocks=0.2),
    2: Tolerance(error=0.3, kl=0.2, routing=0.25, blocks=0.3),
}

FLOAT32_NOISE = _TOLERANCES[23].error
"""Errors below this are the order of float32 sums, and no ratio between them means anything."""
DRIFT = 2.0
"""Decoding rounds the same values as prefill does, so at the same positions its error should be the same."""
TWIN = 3.0
"""Two runs that round independently differ by 1.4 times the error of either, and this is twice that."""
TRANSFORMERS = 1e-3
"""Both sides are float32, but their RoPE angles differ in the last bit, which grows with the position."""
DECAY = 2e-6
"""Some float32 steps below 1, and a 25th of the slowest released slope."""
ROUTER = 1e-4
"""Between the noise of a float32 product and that of TF32's or float16's 10 bits."""
NARROW_SHARE = 0.05
"""Values that were rounded to 16 bits all fit in 16 bits, and almost no others do."""


def tolerance(*formats: DTypeLike) -> Tolerance:
    return _TOLERANCES[min(jnp.finfo(each).nmant for each in formats)]
