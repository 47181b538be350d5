"""A model's weights as ordinary numbers: quantized ones in bfloat16, and with any adapter merged in."""

import numpy as np

from convert.config.model import ModelConfig
from convert.lora.adapters import LORA_A, LORA_B, is_adapter
from convert.tensors.dequantizing import DequantizedWeights
from convert.tensors.specs import Index
from convert.tensors.weights import Weights, read_rows


class MergedWeights:
    """Each value is worked out in float32 and rounded once."""

    def __init__(self, source: Weights, config: ModelConfig) -> None:
        self._plain = plain = DequantizedWeights(source, config)
        self.config, self.source = plain.config, source
        self.tensors = {name: spec for name, spec in plain.tensors.items() if not is_adapter(name)}
        self.set_aside, self.quantized = plain.set_aside, plain.quantized

    def read(self, name: str, index: Index) -> np.ndarray:
        module, source = name.removesuffix("weight"), self.source
        if module + LORA_A not in source.tensors:
            return self._plain.read(name, index)
        *experts, rows, columns = index
        b = read_rows(source, module + LORA_B, (*experts, rows))
        a = source.read(module + LORA_A, (*experts, slice(0, b.shape[-1]), columns))
        return (self._plain.unrounded(name, index) + b @ a).astype(self.tensors[name].dtype)
