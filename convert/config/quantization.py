"""How a config names the format of its quantized weights."""

from dataclasses import replace
from typing import NamedTuple

from convert.config.json_object import JsonObject, is_whole
from convert.config.model import ModelConfig
from convert.errors import CheckpointError

FP8_BLOCK = (128, 128)
"""The block that conversion quantizes to, which is M2's."""
MX_BLOCK = (1, 32)
NVFP4_GROUP = 16


class Quantization(NamedTuple):
    """The fields of `ModelConfig` that `quantization_config` decides."""

    weight_block: tuple[int, int] | None = None
    mx_scales: bool = False
    nvfp4_experts: bool = False


def parse_quantization(settings: JsonObject) -> Quantization:
    if not settings:
        return Quantization()
    settings.require("quant_method")
    settings.only("quant_method", "fp8", "mxfp8")
    settings.only("fmt", "float8_e4m3fn", "e4m3")
    settings.only("activation_scheme", "dynamic")
    if settings.get("quant_method") == "fp8":
        settings.only("scale_fmt", "float")
        settings.only("moe_quant_algo")
        return Quantization(_block(settings))

    settings.only("scale_fmt", "ue8m0")
    settings.only("weight_block_size", list(MX_BLOCK))
    settings.only("moe_quant_algo", "NVFP4")
    settings.only("moe_quant_format", "nvfp4-pack-quantized")
    nvfp4 = "moe_quant_algo" in settings
    settings.only("group_size", NVFP4_GROUP if nvfp4 else MX_BLOCK[1])
    return Quantization(MX_BLOCK, mx_scales=True, nvfp4_experts=nvfp4)


def as_fp8(config: ModelConfig) -> ModelConfig:
    """The config of this model once conversion has quantized it to FP8 blocks."""
    if config.weight_block is not None:
        raise CheckpointError(
            f"The checkpoint is already quantized: config.json names {'MXFP8' if config.mx_scales else 'FP8 blocks'} "
            "in its quantization_config. Leave out the quantize option, or start from a copy in bfloat16."
        )
    return replace(config, weight_block=FP8_BLOCK)


def _block(settings: JsonObject) -> tuple[int, int]:
    match settings.get("weight_block_size"):
        case [rows, columns] if is_whole(rows, 1) and is_whole(columns, 1):
            return int(rows), int(columns)
    raise settings.invalid("weight_block_size", "must be two positive whole numbers")
