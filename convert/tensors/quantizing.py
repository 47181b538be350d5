"""A model's tensors as `convert --quantize fp8` would store them, made as they are read."""

import functools

import numpy as np

from convert.config.model import ModelConfig
from convert.config.quantization import FP8_BLOCK
from convert.tensors.fp8 import SCALE, Quantizer
from convert.tensors.specs import Index
from convert.tensors.table import quantized_tensors
from convert.tensors.weights import Weights


class Fp8Weights:
    """A box of scales is worked out afresh from its weights, so boxes can be read in any order and on any host."""

    def __init__(self, source: Weights, config: ModelConfig) -> None:
        self.tensors, self.set_aside = quantized_tensors(config, source.tensors), source.set_aside
        self._source = source

    def read(self, name: str, index: Index) -> np.ndarray:
        if (weight := name.removesuffix(SCALE)) + SCALE not in self.tensors:
            return self._source.read(name, index)
        read, specs = functools.partial(self._source.read, weight), (self.tensors[weight], self.tensors[weight + SCALE])
        quantizer = Quantizer(weight, read, *specs)
        if name == weight:
            return quantizer.read_weight(index).copy()
        sides = zip(index[-2:], FP8_BLOCK, specs[0].shape[-2:], strict=True)
        quantizer.read_weight((*index[:-2], *(slice(at.start * n, min(at.stop * n, size)) for at, n, size in sides)))
        return quantizer.read_scales(index).copy()
