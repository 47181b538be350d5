"""One op at one size. The checks, the timings, the sweep and the compile tests all take these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Peer = Callable[..., Callable[[], object]]
"""Takes a case's arguments as PyTorch tensors, and returns the call to time. It raises ImportError if it is absent."""


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    """The op, a colon, then the size."""
    arguments: Callable[[], tuple[Any, ...]]
    """Makes seeded random inputs. It can be traced, so `jax.eval_shape` gives their shapes at no cost."""
    function: Callable[..., Any]
    """Runs the public op on those, with the keyword `kernels`."""
    variant: str = ""
    """A number format that has code of its own in the op's kernels, and so can be wrong while the others are right."""
    in_place: int | None = None
    """The argument that the op updates, if any. It is donated, and the op then returns `(result, updated)`."""
    bytes: int
    """The least memory traffic: each input that matters read once, and each output written once."""
    flops: int
    """The least arithmetic in matrix products."""
    fp8: bool = False
    """Whether those products are of FP8 operands, which the tensor cores do at twice the rate."""
    tolerance: float = 0.005
    """The most relative error allowed against the XLA version. For integers, the share of entries that may differ."""
    peers: Mapping[str, Peer] = field(default_factory=dict)
    target_ms: float | None = None
    target_bandwidth: float | None = None
    """A share of the measured bandwidth."""
