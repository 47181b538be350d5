"""A model's weights as ordinary numbers: quantised ones in bfloat16, and with any adapter merged in."""

import dataclasses
import json
from collections.abc import Mapping

import ml_dtypes
import numpy as np
from jaxtyping import Float32

from convert.adapters import LORA_A, LORA_B
from convert.config import ModelConfig
from convert.huggingface import CONFIG_FILE
from convert.quantisation import GLOBAL_SCALE, GROUP_SCALE, NVFP4_GROUP, PACKED, SCALE, Quantisation
from convert.settings import encode_json
from convert.shapes import weight_shapes
from convert.tensors import Index, TensorSpec
from convert.weights import Weights

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class WidenedWeights:
    """Each value is worked out in float32 and rounded once."""

    def __init__(self, source: Weights, config: ModelConfig) -> None:
        self.config = dataclasses.replace(config, **Quantisation()._asdict())
        self._source, self._stored_as = source, config
        shapes = weight_shapes(config, with_head="lm_head.weight" in source.tensors)
        self.quantised = {name for name in shapes if {name + SCALE, name + PACKED} & source.tensors.keys()}
        self.tensors = {
            name: TensorSpec(shape, _BFLOAT16) if name in self.quantised else source.tensors[name]
            for name, shape in shapes.items()
        }
        self.set_aside = {name: spec for name, spec in source.set_aside.items() if not name.endswith(GLOBAL_SCALE)}

    def read(self, name: str, index: Index) -> np.ndarray:
        module, source = name.removesuffix("weight"), self._source
        adapted = module + LORA_A in source.tensors
        if name not in self.quantised and not adapted:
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
            shape = self._source.tensors[name].shape
            return self._source.read(name, (*index, *(slice(0, size) for size in shape[len(index) :])))

        if name not in self.quantised:
            return read(name, index).astype(np.float32)
        if name + PACKED in self._source.tensors:
            packed = read(name + PACKED, index)
            codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
            scales = (
                read(name + GROUP_SCALE, index).astype(np.float32) / read(name + GLOBAL_SCALE, index[:1])[..., None]
            )
            return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales.repeat(NVFP4_GROUP, axis=-1)

        assert self._stored_as.weight_block is not None
        (height, width), values, (*experts, rows) = self._stored_as.weight_block, read(name, index), index
        blocks = np.arange(rows.start, rows.stop) // height
        scales = read(name + SCALE, (*experts, slice(int(blocks[0]), int(blocks[-1]) + 1)))
        scales = scales.view(ml_dtypes.float8_e8m0fnu) if self._stored_as.mx_scales else scales
        scales = scales.astype(np.float32)[..., blocks - blocks[0], :].repeat(width, axis=-1)
        return values.astype(np.float32) * scales[..., : values.shape[-1]]


def without_quantisation(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A checkpoint's small files, with a config that suits its widened weights."""
    raw = json.loads(files[CONFIG_FILE])
    removed = [section.pop("quantization_config", None) for section in (raw, raw.get("text_config") or {})]
    return {**files, CONFIG_FILE: encode_json(raw)} if any(removed) else dict(files)
