"""A model's tensors as `convert --quantize` stores them, made as they are read."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from convert.config.json_object import JsonObject
from convert.config.model import ModelConfig
from convert.config.quantization import parse_quantization
from convert.errors import CheckpointError
from convert.quantizing.base import Quantizer
from convert.quantizing.fp8 import Fp8Quantizer
from convert.quantizing.int4 import Int4Quantizer
from convert.tensors import forms
from convert.tensors.dequantizing import DequantizedWeights
from convert.tensors.formats import FORMATS
from convert.tensors.formats.fp8 import Fp8
from convert.tensors.names import full_name
from convert.tensors.repacking import Repacking
from convert.tensors.specs import Index, TensorSpec
from convert.tensors.table import quantized_tensors
from convert.tensors.weights import Weights

Quantize = Literal["fp8", "int4"]
QUANTIZERS: dict[str, type[Quantizer]] = {"fp8": Fp8Quantizer, "int4": Int4Quantizer}


def can_quantize(config: ModelConfig, method: str) -> bool:
    """Only to fewer bits than any weight has."""
    formats = [FORMATS[scheme.format] for scheme in config.quantization.schemes] if config.quantization else []
    return all(method == "int4" and isinstance(format, Fp8) for format in formats)


def quantized_config(config: ModelConfig, method: str) -> ModelConfig:
    if method not in QUANTIZERS:
        raise CheckpointError(f"quantize is {method!r}, which is not supported. Use 'fp8' or 'int4', or leave it out.")
    if config.quantization and not can_quantize(config, method):
        labels = " and ".join(dict.fromkeys(FORMATS[scheme.format].label for scheme in config.quantization.schemes))
        raise CheckpointError(
            f"The checkpoint is already quantized: its config names {labels}. Leave out the quantize option, or start "
            f"from a copy in bfloat16{' or FP8' * (method == 'int4')}."
        )
    return replace(config, quantization=parse_quantization(JsonObject(QUANTIZERS[method].config, "config.json")))


def requantized_tensors(config: ModelConfig, tensors: Mapping[str, TensorSpec], method: str) -> dict[str, TensorSpec]:
    """FP8 weights that the method leaves alone become bfloat16, since engines take few mixtures of formats."""
    return quantized_tensors(quantized_config(config, method), Repacking(config, tensors).dequantized())


class QuantizedWeights:
    """A box of scales is worked out afresh from its weights, so boxes can be read in any order and on any host."""

    def __init__(self, source: Weights, config: ModelConfig, method: str) -> None:
        self.config = quantized_config(config, method)
        self._source, self._kind = DequantizedWeights(source, config), QUANTIZERS[method]
        self.tensors = requantized_tensors(config, source.tensors, method)
        modules = [name.rpartition(".")[0] for name in self.tensors if name.endswith(self._kind.scales)]
        self.scales = {f"{module}.{self._kind.values}": f"{module}.{self._kind.scales}" for module in modules}
        """The name of each quantized tensor's scales."""
        # compressed-tensors' reader needs the shape that packed values had.
        shapes = {module: self._source.tensors[f"{module}.weight"].shape for module in modules}
        self._shapes = {
            full_name(config, f"{module}.weight_shape"): np.broadcast_to(np.int64(shape[-2:]), (*shape[:-2], 2))
            for module, shape in shapes.items()
            if self._kind.values == forms.PACKED
        }
        described = {name: TensorSpec(shape.shape, shape.dtype) for name, shape in self._shapes.items()}
        self.set_aside = self._source.set_aside | described

    def quantizer(self, values: str) -> Quantizer:
        weight = values.removesuffix(self._kind.values) + "weight"
        read, shape = functools.partial(self._source.unrounded, weight), self._source.tensors[weight].shape
        return self._kind(weight, read, shape, self.tensors[self.scales[values]])

    def read(self, name: str, index: Index) -> np.ndarray:
        if name in self._shapes:
            return self._shapes[name][index].copy()
        if name in self.scales:
            return self.quantizer(name).read_values(index).copy()
        if (values := name.removesuffix(self._kind.scales) + self._kind.values) not in self.scales:
            return self._source.read(name, index)
        quantizer = self.quantizer(values)
        sides = zip(index[-2:], quantizer.block, self.tensors[values].shape[-2:], strict=True)
        quantizer.read_values((*index[:-2], *(slice(at.start * n, min(at.stop * n, size)) for at, n, size in sides)))
        return quantizer.read_scales(index).copy()
