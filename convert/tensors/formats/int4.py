"""What the formats of grouped integers share. In each, an int32 holds eight codes, the lowest nibble first."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import ml_dtypes
import numpy as np
from jaxtyping import Float, Int32, UInt8

from convert.config.quantization.scheme import Scheme
from convert.errors import CheckpointError
from convert.tensors import forms
from convert.tensors.formats.base import Format, ReadPart, Repacked, Shape
from convert.tensors.specs import BYTE, Index, Part, TensorSpec

INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class Int4(Format):
    scales: ClassVar[str]
    g_idx: ClassVar[str]
    scale_dtypes: ClassVar = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32)))

    @abc.abstractmethod
    def read_words(self, read: ReadPart, rows: slice, words: slice) -> Int32[np.ndarray, "rows words"]:
        """Each word has eight columns of a row, in order. `rows` starts and stops at multiples of 8."""

    @abc.abstractmethod
    def read_scales(self, scheme: Scheme, read: ReadPart) -> Float[np.ndarray, "out groups"]: ...

    @abc.abstractmethod
    def read_zeros(self, scheme: Scheme, read: ReadPart) -> UInt8[np.ndarray, "out groups"]: ...

    def multiples(self, scheme: Scheme) -> Shape:
        return 8, scheme.block[1] or 8

    def in_memory(self, scheme: Scheme, shape: Shape, stored: Mapping[str, TensorSpec]) -> dict[str, str | Repacked]:
        groups = scheme.blocks_in(shape)
        tensors: dict[str, str | Repacked] = {
            forms.PACKED: Repacked(TensorSpec((shape[0], shape[1] // 4), forms.INT4), self._read_codes),
            forms.SCALE: Repacked.whole(groups, stored[self.scales].dtype, partial(self.read_scales, scheme)),
        }
        if not scheme.symmetric:
            tensors[forms.ZERO_POINT] = Repacked.whole(groups, BYTE, partial(self.read_zeros, scheme))
        if scheme.act_order:
            tensors[forms.G_IDX] = Repacked.whole(shape[1:], INT32, partial(self._read_g_idx, groups[1]))
        return tensors

    def _words(self, *shape: int) -> Part:
        return Part(shape, (INT32,), self.label)

    def _read_codes(self, read: ReadPart, index: Index) -> np.ndarray:
        rows, columns = index
        top, left = rows.start // 8 * 8, columns.start // 2
        words = self.read_words(read, slice(top, -(-rows.stop // 8) * 8), slice(left, -(-columns.stop // 2)))
        halves = np.ascontiguousarray(words).view(forms.INT4)
        return halves[rows.start - top : rows.stop - top, columns.start - 2 * left : columns.stop - 2 * left]

    def _read_g_idx(self, groups: int, read: ReadPart) -> Int32[np.ndarray, " in"]:
        g_idx = read(self.g_idx)
        if not 0 <= g_idx.min() <= g_idx.max() < groups:
            raise CheckpointError(
                f"{read.module}.{self.g_idx} names a group outside the {groups} that have scales. "
                "Download the checkpoint again."
            )
        return g_idx
