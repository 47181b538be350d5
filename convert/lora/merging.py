"""A model's weights as ordinary numbers: quantized ones in bfloat16, and with any adapter merged in."""

import dataclasses
import json
from collections.abc import Mapping

import ml_dtypes
import numpy as np
from jaxtyping import Float32

from convert.config.model import ModelConfig
from convert.config.quantization import Quantization
from convert.hf.files import CONFIG_FILE
from convert.io.files import encode_json
from convert.lora.adapters import LORA_A, LORA_B
from convert.tensors.nvfp4 import GLOBAL_SCALE
from convert.tensors.shapes import weight_shapes
from convert.tensors.specs import Index, TensorSpec
from convert.tensors.table import number_format
from convert.tensors.weights import Weights

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class MergedWeights:
    """Each value is worked out in float32 and rounded once."""

    def __init__(self, source: Weights, config: ModelConfig) -> None:
        self.config = dataclasses.replace(config, **Quantization()._asdict())
        self.source, self._stored_as = source, config
        shapes = weight_shapes(config, with_head="lm_head.weight" in source.tensors)
        self.quantized = {name: each for name in shapes if (each := number_format(name, source.tensors.__contains__))}
        self.tensors = {
            name: TensorSpec(shape, _BFLOAT16) if name in self.quantized else source.tensors[name]
            for name, shape in shapes.items()
        }
        self.set_aside = {name: spec for name, spec in source.set_aside.items() if not name.endswith(GLOBAL_SCALE)}

    def read(self, name: str, index: Index) -> np.ndarray:
        module, source = name.removesuffix("weight"), self.source
        adapted = module + LORA_A in source.tensors
        if name not in self.quantized and not adapted:
            return source.read(name, index)
        *experts, rows, columns = index
        values = self._rows(name, (*experts, rows))[..., columns]
        if adapted:
            rank = slice(0, source.tensors[module + LORA_B].shape[-1])
            b, a = (
                source.read(module + LORA_B, (*experts, rows, rank)),
                source.read(module + LORA_A, (*experts, rank, columns)),
            )
            values = values + b @ a
        return values.astype(self.tensors[name].dtype)

    def _rows(self, name: str, index: Index) -> Float32[np.ndarray, "*experts rows in"]:
        def read(name: str, index: Index) -> np.ndarray:
            shape = self.source.tensors[name].shape
            return self.source.read(name, (*index, *(slice(0, size) for size in shape[len(index) :])))

        if format := self.quantized.get(name):
            return format.dequantize(self._stored_as, name, read, index)
        return read(name, index).astype(np.float32)


def without_quantization(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A checkpoint's small files, with a config that suits its dequantized weights."""
    raw = json.loads(files[CONFIG_FILE])
    removed = [section.pop("quantization_config", None) for section in (raw, raw.get("text_config") or {})]
    return {**files, CONFIG_FILE: encode_json(raw)} if any(removed) else dict(files)
