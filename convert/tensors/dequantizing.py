"""A checkpoint's tensors with nothing quantized, made as they are read."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float32

from convert.config.model import ModelConfig
from convert.tensors import forms
from convert.tensors.names import is_set_aside
from convert.tensors.repacking import RepackedWeights
from convert.tensors.specs import BFLOAT16, Index
from convert.tensors.weights import Weights


class DequantizedWeights:
    """What was quantized is bfloat16."""

    def __init__(self, source: Weights, config: ModelConfig) -> None:
        self._source, self._stored_as = RepackedWeights(source, config), config
        self.tensors = self._source.repacking.dequantized()
        self.quantized = {f"{module}.weight" for module in self._source.repacking.shapes}
        self.config = replace(config, quantization=None)
        self.set_aside = {name: spec for name, spec in source.set_aside.items() if is_set_aside(self.config, name)}

    def read(self, name: str, index: Index) -> np.ndarray:
        return (
            self.unrounded(name, index).astype(BFLOAT16) if name in self.quantized else self._source.read(name, index)
        )

    def unrounded(self, name: str, index: Index) -> Float32[np.ndarray, "*experts rows columns"]:
        if name in self.quantized:
            return forms.dequantize(self._source, self._stored_as, name.removesuffix(".weight"), index[:-1])[
                ..., index[-1]
            ]
        values = self._source.read(name, index)
        if values.dtype == BFLOAT16:
            # It is the upper half of a float32, and shifting is several times faster than the cast.
            return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32)
