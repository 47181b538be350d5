"""The int4 of compressed-tensors. Codes and zero points are both signed numbers plus 8, so the offsets cancel."""

import numpy as np
from jaxtyping import Float, Int32, UInt8

from convert.config.quantization.scheme import Scheme
from convert.tensors import forms
from convert.tensors.formats.base import ReadPart, Shape
from convert.tensors.formats.int4 import Int4
from convert.tensors.specs import BFLOAT16, FLOAT32, Part


class PackQuantized(Int4):
    scales, g_idx = forms.SCALE, forms.G_IDX
    scale_dtypes = (BFLOAT16, np.dtype(np.float16), FLOAT32)

    def shape(self, stored: Shape) -> Shape:
        return stored[0], 8 * stored[1]

    def parts(self, scheme: Scheme, shape: Shape) -> dict[str, Part]:
        (rows, columns), groups = shape, scheme.blocks_in(shape)[1]
        parts = {self.values: self._words(rows, columns // 8)}
        parts[self.scales] = Part((rows, groups), self.scale_dtypes, self.label)
        if not scheme.symmetric:
            parts[forms.ZERO_POINT] = self._words(rows // 8, groups)
        if scheme.act_order:
            parts[self.g_idx] = self._words(columns)
        return parts

    def read_words(self, read: ReadPart, rows: slice, words: slice) -> Int32[np.ndarray, "rows words"]:
        return read(self.values, rows, words)

    def read_scales(self, scheme: Scheme, read: ReadPart) -> Float[np.ndarray, "out groups"]:
        return read(self.scales)

    def read_zeros(self, scheme: Scheme, read: ReadPart) -> UInt8[np.ndarray, "out groups"]:
        return forms.nibbles(read(forms.ZERO_POINT).T).T
