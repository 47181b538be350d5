"""Projections and experts as FP8 in blocks of 128 by 128, as M2 is released."""

from typing import ClassVar

import ml_dtypes
import numpy as np
from jaxtyping import Float, Float32

from convert.quantizing.base import Quantizer
from convert.tensors import forms
from convert.tensors.specs import FP8, Index

_SIDE = 128
_LARGEST = np.float32(ml_dtypes.finfo(FP8).max)


class Fp8Quantizer(Quantizer):
    values, scales, block = forms.WEIGHT, forms.FP8_SCALE, (_SIDE, _SIDE)
    config: ClassVar = {
        "quant_method": "fp8",
        "fmt": FP8.name,
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
    }

    def _read_matrix(self, expert: Index, rows: slice, columns: slice) -> Float[np.ndarray, "rows columns"]:
        top, left = rows.start // _SIDE * _SIDE, columns.start // _SIDE * _SIDE
        right = min(-(-columns.stop // _SIDE) * _SIDE, self._shape[-1])
        starts = range(top, rows.stop, _SIDE)
        out = np.empty((len(starts) * _SIDE, right - left), FP8)
        # One row of blocks at a time keeps the float32 copies small enough for the processor's cache.
        for start in starts:
            band = slice(start, min(start + _SIDE, self._shape[-2]))
            values = self._source((*expert, band, slice(left, right)))
            scales = self._quantize(values.reshape(values.shape[-2:]), out[start - top : band.stop - top])
            self._scales[expert][..., start // _SIDE, left // _SIDE : left // _SIDE + len(scales)] = scales
        return out[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]

    def _quantize(
        self, values: Float32[np.ndarray, "rows columns"], out: Float[np.ndarray, "rows columns"]
    ) -> Float32[np.ndarray, " blocks"]:
        """Fills `out` with one row of blocks, each scaled so that its largest value is FP8's largest."""
        peaks = self._finite(np.maximum.reduceat(np.abs(values).max(axis=0), np.arange(0, values.shape[1], _SIDE)))
        # The floor keeps a block of zeros from dividing by zero, and scales from being flushed to zero on a device.
        scales = np.maximum(peaks / _LARGEST, np.finfo(np.float32).tiny)
        values /= scales.repeat(_SIDE)[: values.shape[1]]
        out[...] = values.clip(-_LARGEST, _LARGEST, out=values)
        return scales
