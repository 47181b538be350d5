"""The shape and dtype of a tensor, as it is and as it may be."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from convert.errors import CheckpointError

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOATS = (np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16))
BYTE = np.dtype(np.uint8)

Index = tuple[slice, ...]
"""A box within a tensor: one slice for each axis."""
ReadRows = Callable[[str, Index], np.ndarray]
"""Reads a named tensor at these slices of its first axes, and the whole of the others."""


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Part:
    """One of the tensors that hold a weight."""

    shape: tuple[int, ...]
    dtypes: tuple[np.dtype, ...]
    """Those it may have, the releases' first."""
    format: str | None = None
    """The format's name for messages, or None for a weight that is not quantized."""


def require_whole_groups(name: str, shape: tuple[int, ...], group: int, label: str) -> None:
    if shape[-1] % group:
        raise CheckpointError(
            f"config.json gives {name} {shape[-1]} columns, but {label} needs a multiple of {group}. "
            "Check that the config and weights match."
        )
