"""A rough model of a decode step's time, in the bytes that a device could read meanwhile.

It is worked out and never timed, so that the same requests take the same steps, and are rounded alike, in every run.
"""

from collections.abc import Callable
from typing import NamedTuple

from minimax_jax.engine.speculation.programs import shared_with
from minimax_jax.engine.speculation.proposer import Proposer
from minimax_jax.engine.worker.buckets import Bucket
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.traffic import weights_read
from minimax_jax.model.weights import named_weights
from pallas_kernels.dispatch import is_host


class _Device(NamedTuple):
    layer: float
    """What a layer's launches and collectives cost, however little they do."""
    arithmetic: Callable[[int], float]
    """From a number of tokens to the time of their products, in reads of the weights that one of them uses."""


# Both are fitted to the demo model. XLA multiplies the first few rows one by one, and more share a dot.
_CPU = _Device(layer=2e6, arithmetic=lambda tokens: min(tokens, 3 + 0.45 * tokens))
_CPU_KERNELS = _Device(layer=2e6, arithmetic=lambda tokens: 0.2 * tokens)
# From an H100's data sheet: 20 launches of 4 microseconds at 3 TB/s, and about half of its peak arithmetic.
_GPU = _Device(layer=2.4e8, arithmetic=lambda tokens: tokens / 100)


class StepCost:
    def __init__(self, model: MiniMax, proposer: Proposer) -> None:
        self._on_cpu = is_host(model.mesh)
        self._device = _GPU if not self._on_cpu else _CPU_KERNELS if model.kernels == "auto" else _CPU
        self._proposer, self._layers = proposer, len(model.layers)
        self._read = weights_read(model)
        own = {name: bytes_per_device(each) for name, each in named_weights(proposer).items() if "embed" not in name}
        head = 0 if not own or "lm_head.weight" in own else bytes_per_device(shared_with(model).lm_head)
        self._draft = sum(own.values()) + head, 1 + len(getattr(proposer, "layers", ()))

    def __call__(self, bucket: Bucket, rows: int, all_rows: int) -> float:
        """Of a step that drafts as many tokens as it verifies, with `rows` in its fullest group.

        A CPU pays for the rows that are padding too.
        """
        (layer, arithmetic), (weights, layers) = self._device, self._draft
        paid, passes = bucket.rows if self._on_cpu else rows, self._proposer.passes(bucket.width - 1)
        target = (
            self._layers * layer + self._read(all_rows * bucket.width) + self._read(1) * arithmetic(paid * bucket.width)
        )
        drafted = paid * (bucket.width - 1) // max(passes, 1)
        return target + passes * (layers * layer + weights * (1 + arithmetic(drafted)))
