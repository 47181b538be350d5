"""How far one run is from another, position by position."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Float64

from minimax_jax.verify.recording import Positions
from minimax_jax.verify.trace import Trace

WINDOWS = 4


@dataclass(frozen=True)
class Window:
    """A stretch of positions. Its error is the median of theirs."""

    first: int
    last: int
    error: float
    kl: float
    top1: float


@dataclass(frozen=True)
class Errors:
    """Where a run is not finite, its errors are infinite."""

    positions: Positions
    error: Float64[np.ndarray, " positions"]
    """The logits' relative L2 error."""
    kl: Float64[np.ndarray, " positions"]
    top1: Bool[np.ndarray, " positions"]
    layers: Float64[np.ndarray, "positions layers"]
    """The relative L2 error of each layer's output."""

    @classmethod
    def between(cls, actual: Trace, expected: Trace, positions: Positions) -> Self:
        """`expected` may end before `actual` does."""
        rows = range(len(expected.logits))
        return cls(
            positions=positions[: len(rows)],
            error=np.array([relative_error(actual.logits[row], expected.logits[row]) for row in rows]),
            kl=np.array([_divergence(actual.logits[row], expected.logits[row]) for row in rows]),
            top1=actual.logits[: len(rows)].argmax(-1) == expected.logits.argmax(-1),
            layers=np.array([relative_error(actual.layers[row], expected.layers[row]) for row in rows]),
        )

    @functools.cached_property
    def windows(self) -> list[Window]:
        columns = (np.array_split(column, WINDOWS) for column in (self.positions, self.error, self.kl, self.top1))
        return [
            Window(int(at[0]), int(at[-1]), float(np.median(error)), float(kl.mean()), float(top1.mean()))
            for at, error, kl, top1 in zip(*columns, strict=True)
        ]

    @property
    def worst(self) -> float:
        """The error of the worst window, or infinity if any logit is not finite."""
        return max(window.error for window in self.windows) if np.isfinite(self.error).all() else np.inf

    @property
    def worst_by_layer(self) -> Float64[np.ndarray, " layers"]:
        medians = np.max([np.median(part, axis=0) for part in np.array_split(self.layers, WINDOWS)], axis=0)
        return np.where(np.isfinite(self.layers).all(axis=0), medians, np.inf)


def relative_error(
    actual: Float[np.ndarray, "*rows width"], expected: Float[np.ndarray, "*rows width"]
) -> Float64[np.ndarray, "*rows"]:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    with np.errstate(all="ignore"):
        distance = np.linalg.norm(actual - expected, axis=-1)
        # A token whose embedding is all zeros has outputs of zero.
        error = np.where(distance == 0, 0.0, distance / np.linalg.norm(expected, axis=-1))
    return np.where(np.isnan(error), np.inf, error)


def narrow_share(values: Float[np.ndarray, "..."]) -> float:
    """The share of the nonzero values that 16 bits hold exactly. True float32 values do so once in 8,192 times."""
    values = np.asarray(values, np.float32)
    bits = values[(values != 0) & np.isfinite(values)].view(np.uint32)
    return float(np.mean(bits & 0x1FFF == 0)) if bits.size else 0.0


def percent(share: float) -> str:
    if not np.isfinite(share):
        return "not finite"
    return f"{share:.1e}" if 0 < share < 1e-4 else f"{100 * share:.{2 if share < 0.1 else 3}g}%"


def _divergence(actual: Float[np.ndarray, " vocab"], expected: Float[np.ndarray, " vocab"]) -> float:
    """KL(expected || actual), in nats."""

    def log_softmax(logits: np.ndarray) -> np.ndarray:
        shifted = logits.astype(np.float64) - logits.max()
        return shifted - np.log(np.exp(shifted).sum())

    with np.errstate(all="ignore"):
        p, q = log_softmax(expected), log_softmax(actual)
        divergence = float(np.exp(p) @ (p - q))
    return np.inf if np.isnan(divergence) else max(divergence, 0.0)
