"""AWQ's tensors, which are stored transposed. Codes and zero points are packed along the rows, even ones first."""

import numpy as np
from jaxtyping import Float, Int32, UInt8, UInt32

from convert.config.quantization.scheme import Scheme
from convert.tensors import forms
from convert.tensors.formats.base import ReadPart, Shape
from convert.tensors.formats.int4 import Int4
from convert.tensors.specs import Part

_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq(Int4):
    scales = "scales"

    def shape(self, stored: Shape) -> Shape:
        return 8 * stored[1], stored[0]

    def parts(self, scheme: Scheme, shape: Shape) -> dict[str, Part]:
        (rows, columns), groups = shape, scheme.blocks_in(shape)[1]
        return {
            self.values: self._words(columns, rows // 8),
            self.scales: Part((groups, rows), self.scale_dtypes, self.label),
            "qzeros": self._words(groups, rows // 8),
        }

    def read_words(self, read: ReadPart, rows: slice, words: slice) -> Int32[np.ndarray, "rows words"]:
        stored = read(self.values, slice(8 * words.start, 8 * words.stop), slice(rows.start // 8, rows.stop // 8))
        squares = stored.view(np.uint32).reshape(-1, 8, stored.shape[1])
        _transpose_nibbles(squares)
        return squares[:, _NIBBLE_OF_ROW].T.reshape(-1, len(squares)).view(np.int32)

    def read_scales(self, scheme: Scheme, read: ReadPart) -> Float[np.ndarray, "out groups"]:
        return read(self.scales).T

    def read_zeros(self, scheme: Scheme, read: ReadPart) -> UInt8[np.ndarray, "out groups"]:
        zeros = forms.nibbles(read("qzeros"))
        return zeros.reshape(len(zeros), -1, 8)[..., _NIBBLE_OF_ROW].reshape(zeros.shape).T


def _transpose_nibbles(squares: UInt32[np.ndarray, "words 8 row_words"]) -> None:
    """In place, nibble j of word i becomes nibble i of word j: quarters change places, then their quarters do."""
    for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        first, second = np.moveaxis(squares.reshape(len(squares), -1, 2, side, squares.shape[2]), 2, 0)
        difference = (first >> 4 * side ^ second) & mask
        second ^= difference
        first ^= difference << 4 * side
