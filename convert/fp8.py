"""Quantising a weight to FP8 blocks, a box at a time."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from jaxtyping import Float, Float32

from convert.errors import CheckpointError
from convert.quantisation import FP8, FP8_BLOCK
from convert.tensors import Index, TensorSpec

QUANTIZATION_CONFIG: dict[str, Any] = {
    "quant_method": "fp8",
    "fmt": FP8.name,
    "activation_scheme": "dynamic",
    "weight_block_size": list(FP8_BLOCK),
}
"""What config.json says of such weights."""

_ROWS, _COLUMNS = FP8_BLOCK
_LARGEST = np.float32(ml_dtypes.finfo(FP8).max)


class Quantiser:
    """Gives a weight's FP8 values. Its scales are found on the way, so that the source is read only once."""

    def __init__(
        self, name: str, source: Callable[[Index], np.ndarray], weight: TensorSpec, scales: TensorSpec
    ) -> None:
        self._name, self._source, self._shape = name, source, weight.shape
        self._scales = np.empty(scales.shape, scales.dtype)

    def read_weight(self, index: Index) -> Float[np.ndarray, "*experts rows columns"]:
        """Any box. It is widened to whole blocks, so boxes that share a block find the same scale for it."""
        *experts, rows, columns = index
        top, left = rows.start // _ROWS * _ROWS, columns.start // _COLUMNS * _COLUMNS
        right = min(-(-columns.stop // _COLUMNS) * _COLUMNS, self._shape[-1])
        starts = range(top, rows.stop, _ROWS)
        out = np.empty([*(axis.stop - axis.start for axis in experts), len(starts) * _ROWS, right - left], FP8)
        # One row of blocks at a time keeps the float32 copies small enough for the processor's cache.
        for place in np.ndindex(out.shape[:-2]):
            expert = [axis.start + offset for axis, offset in zip(experts, place, strict=True)]
            for start in starts:
                band = slice(start, min(start + _ROWS, self._shape[-2]))
                values = self._source((*(slice(one, one + 1) for one in expert), band, slice(left, right)))
                scales = self._quantise(values.reshape(values.shape[-2:]), out[place][start - top : band.stop - top])
                self._scales[(*expert, start // _ROWS)][left // _COLUMNS :][: len(scales)] = scales
        return out[..., rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]

    def read_scales(self, index: Index) -> Float32[np.ndarray, "*experts row_blocks column_blocks"]:
        """Right only once all of the weight has been read."""
        return self._scales[index]

    def _quantise(
        self, values: Float[np.ndarray, "rows columns"], out: Float[np.ndarray, "rows columns"]
    ) -> Float32[np.ndarray, " blocks"]:
        """Fills `out` with one row of blocks, each scaled so that its largest value is FP8's largest."""
        values = _widen(values)
        peaks = np.maximum.reduceat(np.abs(values).max(axis=0), np.arange(0, values.shape[1], _COLUMNS))
        if not np.isfinite(peaks).all():
            raise CheckpointError(
                f"{self._name} holds NaN or infinity, so it cannot be quantised. Download the checkpoint again."
            )
        # The floor keeps a block of zeros from dividing by zero, and scales from being flushed to zero on a device.
        scales = np.maximum(peaks / _LARGEST, np.finfo(np.float32).tiny)
        values /= scales.repeat(_COLUMNS)[: values.shape[1]]
        out[...] = values.clip(-_LARGEST, _LARGEST, out=values)
        return scales


def _widen(values: Float[np.ndarray, "*shape"]) -> Float32[np.ndarray, "*shape"]:
    """A float32 copy. A bfloat16 is the upper half of one, and shifting is several times faster than the cast."""
    if values.dtype == ml_dtypes.bfloat16:
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32)
