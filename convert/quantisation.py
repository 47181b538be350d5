"""The formats of quantised weights: how a config names each, and which tensors make up one weight in it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from convert.config import ModelConfig
from convert.errors import CheckpointError
from convert.settings import Settings, is_whole

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOATS = (np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16))
_BYTE = np.dtype(np.uint8)

# Each of these is added to a weight's name.
SCALE = "_scale_inv"
"""The scales of FP8 blocks and MXFP8. They multiply the weight, despite the name."""
PACKED = "_packed"
"""NVFP4 codes, two to a byte with the low nibble first."""
GROUP_SCALE = "_scale"
GLOBAL_SCALE = "_global_scale"
"""One number for a whole NVFP4 matrix, which divides it."""

FP8_BLOCK = (128, 128)
"""The block that conversion quantises to, which is M2's."""
MX_BLOCK = (1, 32)
NVFP4_GROUP = 16


class Quantisation(NamedTuple):
    """The fields of `ModelConfig` that `quantization_config` decides."""

    weight_block: tuple[int, int] | None = None
    mx_scales: bool = False
    nvfp4_experts: bool = False


@dataclass(frozen=True)
class Part:
    """One of the tensors that hold a weight."""

    shape: tuple[int, ...]
    dtypes: tuple[np.dtype, ...]
    """Those it may have, the releases' first."""
    format: str | None = None
    """The format's name for messages, or None for a weight that is not quantised."""


def parse_quantisation(settings: Settings) -> Quantisation:
    if not settings:
        return Quantisation()
    settings.require("quant_method")
    settings.only("quant_method", "fp8", "mxfp8")
    settings.only("fmt", "float8_e4m3fn", "e4m3")
    settings.only("activation_scheme", "dynamic")
    if settings.get("quant_method") == "fp8":
        settings.only("scale_fmt", "float")
        settings.only("moe_quant_algo")
        return Quantisation(_block(settings))

    settings.only("scale_fmt", "ue8m0")
    settings.only("weight_block_size", list(MX_BLOCK))
    settings.only("moe_quant_algo", "NVFP4")
    settings.only("moe_quant_format", "nvfp4-pack-quantized")
    nvfp4 = "moe_quant_algo" in settings
    settings.only("group_size", NVFP4_GROUP if nvfp4 else MX_BLOCK[1])
    return Quantisation(MX_BLOCK, mx_scales=True, nvfp4_experts=nvfp4)


def as_fp8(config: ModelConfig) -> ModelConfig:
    """The config of this model once conversion has quantised it to FP8 blocks."""
    if config.weight_block is not None:
        raise CheckpointError(
            f"The checkpoint is already quantised: config.json names {'MXFP8' if config.mx_scales else 'FP8 blocks'} "
            "in its quantization_config. Leave out the quantize option, or start from a copy in bfloat16."
        )
    return replace(config, weight_block=FP8_BLOCK)


def fp8_parts(config: ModelConfig, name: str, shape: tuple[int, ...]) -> Mapping[str, Part]:
    """A weight in FP8 blocks or MXFP8, whichever the config names."""
    if config.weight_block is None:
        raise CheckpointError(
            f"The checkpoint has FP8 scales for {name}, but config.json has no quantization_config to give "
            "their weight_block_size. Restore the original config.json."
        )
    rows, columns = config.weight_block
    label = "MXFP8" if config.mx_scales else "FP8 blocks"
    if config.mx_scales:
        _require_whole_groups(name, shape, columns, label)
    scales = (*shape[:-2], math.ceil(shape[-2] / rows), math.ceil(shape[-1] / columns))
    return {
        name: Part(shape, (FP8,), label),
        name + SCALE: Part(scales, (_BYTE,) if config.mx_scales else FLOATS, label),
    }


def nvfp4_parts(config: ModelConfig, name: str, shape: tuple[int, ...]) -> Mapping[str, Part]:
    """A layer's stacked experts in NVFP4."""
    if not config.nvfp4_experts:
        raise CheckpointError(
            f"The checkpoint has {name}{PACKED}, but config.json does not set quantization_config.moe_quant_algo to "
            "NVFP4, so its format is unknown. Restore the original config.json."
        )
    _require_whole_groups(name, shape, NVFP4_GROUP, "NVFP4")
    experts, rows, columns = shape
    return {
        name + PACKED: Part((experts, rows, columns // 2), (_BYTE,), "NVFP4"),
        name + GROUP_SCALE: Part((experts, rows, columns // NVFP4_GROUP), (FP8,), "NVFP4"),
        name + GLOBAL_SCALE: Part((experts, 1), (np.dtype(np.float32),), "NVFP4"),
    }


def _block(settings: Settings) -> tuple[int, int]:
    match settings.get("weight_block_size"):
        case [rows, columns] if is_whole(rows, 1) and is_whole(columns, 1):
            return int(rows), int(columns)
    raise settings.invalid("weight_block_size", "must be two positive whole numbers")


def _require_whole_groups(name: str, shape: tuple[int, ...], group: int, label: str) -> None:
    if shape[-1] % group:
        raise CheckpointError(
            f"config.json gives {name} {shape[-1]} columns, but {label} needs a multiple of {group}. "
            "Check that the config and weights match."
        )
