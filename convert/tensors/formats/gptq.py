"""GPTQ's tensors, which are stored transposed. Codes are packed along the columns, and zero points along the rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int32, UInt8

from convert.config.quantization.scheme import Scheme
from convert.errors import CheckpointError
from convert.tensors import forms
from convert.tensors.formats.base import ReadPart, Repacked, Shape
from convert.tensors.formats.int4 import Int4
from convert.tensors.specs import Part, TensorSpec


class Gptq(Int4):
    scales, g_idx = "scales", "g_idx"

    def shape(self, stored: Shape) -> Shape:
        return stored[1], 8 * stored[0]

    def parts(self, scheme: Scheme, shape: Shape) -> dict[str, Part]:
        (rows, columns), groups = shape, scheme.blocks_in(shape)[1]
        return {
            self.values: self._words(columns // 8, rows),
            self.scales: Part((groups, rows), self.scale_dtypes, self.label),
            "qzeros": self._words(groups, rows // 8),
            self.g_idx: replace(self._words(columns), optional=not scheme.act_order),
        }

    def in_memory(self, scheme: Scheme, shape: Shape, stored: Mapping[str, TensorSpec]) -> dict[str, str | Repacked]:
        """The tensors that the config makes needless are not loaded, but they must bear it out."""

        def checked_scales(read: ReadPart) -> np.ndarray:
            # Programs disagree about the offset, so either way of writing 8 counts, whatever the label.
            if scheme.symmetric and np.unique(forms.nibbles(read("qzeros"))).tolist() not in ([7], [8]):
                raise _mislabelled(f"{read.module}.qzeros has zero points other than 8", "sym to false")
            in_order = np.arange(shape[1]) // scheme.block_in(shape)[1]
            if self.g_idx in stored and not scheme.act_order and (read(self.g_idx) != in_order).any():
                raise _mislabelled(f"{read.module}.g_idx scatters its groups", "desc_act to true")
            return self.read_scales(scheme, read)

        scales = Repacked.whole(scheme.blocks_in(shape), stored[self.scales].dtype, checked_scales)
        return super().in_memory(scheme, shape, stored) | {forms.SCALE: scales}

    def read_words(self, read: ReadPart, rows: slice, words: slice) -> Int32[np.ndarray, "rows words"]:
        return read(self.values, words, rows).T

    def read_scales(self, scheme: Scheme, read: ReadPart) -> Float[np.ndarray, "out groups"]:
        return read(self.scales).T

    def read_zeros(self, scheme: Scheme, read: ReadPart) -> UInt8[np.ndarray, "out groups"]:
        return (forms.nibbles(read("qzeros")).T + scheme.zero_offset) % 16


def _mislabelled(finding: str, remedy: str) -> CheckpointError:
    return CheckpointError(f"{finding}, which its quantization settings deny. If the weights are right, set {remedy}.")
