"""E2M1 values, two in a byte. NVFP4 has an E4M3 scale for each 16 and one for the matrix, MXFP4 an exponent for 32."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from convert.config.quantization.scheme import Scheme
from convert.tensors import forms
from convert.tensors.formats.base import Format, ReadPart, Repacked, Shape
from convert.tensors.specs import BYTE, FLOAT32, FP8, Part, TensorSpec

MULTIPLIER = "weight_scale_2"
"""ModelOpt's scale for the matrix multiplies it, where that of compressed-tensors divides."""


@dataclass(frozen=True)
class Fp4(Format):
    global_scale: str | None = None

    def shape(self, stored: Shape) -> Shape:
        return stored[0], 2 * stored[1]

    def multiples(self, scheme: Scheme) -> Shape:
        return scheme.block

    def parts(self, scheme: Scheme, shape: Shape) -> dict[str, Part]:
        parts = {
            self.values: Part((shape[0], shape[1] // 2), (BYTE,), self.label),
            forms.SCALE: Part(scheme.blocks_in(shape), (FP8 if self.global_scale else BYTE,), self.label),
        }
        return parts | {self.global_scale: Part((1,), (FLOAT32,), self.label)} if self.global_scale else parts

    def in_memory(self, scheme: Scheme, shape: Shape, stored: Mapping[str, TensorSpec]) -> dict[str, str | Repacked]:
        tensors: dict[str, str | Repacked] = {forms.PACKED: self.values, forms.SCALE: forms.SCALE}
        if self.global_scale == MULTIPLIER:
            tensors[forms.GLOBAL_SCALE] = Repacked.whole((1,), FLOAT32, _divisor)
        elif self.global_scale:
            tensors[forms.GLOBAL_SCALE] = self.global_scale
        return tensors


def _divisor(read: ReadPart) -> np.ndarray:
    with np.errstate(divide="ignore"):  # A matrix of zeros stays one when it is divided by infinity.
        return 1 / read(MULTIPLIER)
