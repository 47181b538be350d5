"""E4M3 values with a scale for each block. MXFP8 has blocks of 1 by 32, and scales that are exponents."""

from collections.abc import Mapping
from dataclasses import dataclass

from convert.config.quantization.scheme import WHOLE, Scheme
from convert.tensors import forms
from convert.tensors.formats.base import Format, Repacked, Shape
from convert.tensors.specs import BYTE, FLOATS, FP8, Part, TensorSpec


@dataclass(frozen=True)
class Fp8(Format):
    scales: str
    exponents: bool = False

    def shape(self, stored: Shape) -> Shape:
        return stored

    def multiples(self, scheme: Scheme) -> Shape:
        return scheme.block if self.exponents else (1, 1)

    def parts(self, scheme: Scheme, shape: Shape) -> dict[str, Part]:
        blocks = (1,) if scheme.block == (WHOLE, WHOLE) else scheme.blocks_in(shape)
        return {
            self.values: Part(shape, (FP8,), self.label),
            self.scales: Part(blocks, (BYTE,) if self.exponents else FLOATS, self.label),
        }

    def in_memory(self, scheme: Scheme, shape: Shape, stored: Mapping[str, TensorSpec]) -> dict[str, str | Repacked]:
        one = Repacked.whole((1, 1), stored[self.scales].dtype, lambda read: read(self.scales))
        return {forms.WEIGHT: self.values, forms.FP8_SCALE: one if scheme.block == (WHOLE, WHOLE) else self.scales}
