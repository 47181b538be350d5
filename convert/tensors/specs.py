"""The shape and dtype of a tensor, as it is and as it may be."""

import math
from dataclasses import dataclass, replace
from typing import Self

import ml_dtypes
import numpy as np

FP8, BFLOAT16, FLOAT32 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
FLOATS = (FLOAT32, BFLOAT16, np.dtype(np.float16))
BYTE = np.dtype(np.uint8)

Index = tuple[slice, ...]
"""A box within a tensor: one slice for each axis."""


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
    optional: bool = False

    def fits(self, spec: TensorSpec) -> bool:
        """Files may leave out a last axis that has one entry, as of a scale for each row or for the whole matrix."""
        return spec.dtype in self.dtypes and self.shape in (spec.shape, (*spec.shape, 1))

    def stacked(self, *experts: int) -> Self:
        return replace(self, shape=(*experts, *self.shape))

    def unstacked(self) -> Self:
        return replace(self, shape=self.shape[1:])
