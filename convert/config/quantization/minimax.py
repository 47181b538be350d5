"""The formats of MiniMax's own releases. Their skip lists name no projection."""

from convert.config.json_object import JsonObject
from convert.config.quantization.scheme import EVERY, MX_BLOCK, NVFP4_BLOCK, Quantization, Scheme, anywhere, read_block


def parse_fp8(settings: JsonObject) -> Quantization:
    _check_e4m3(settings)
    settings.only("scale_fmt", "float")
    settings.only("moe_quant_algo")
    return Quantization.of("fp8", {EVERY: Scheme("fp8", read_block(settings, "weight_block_size"))})


def parse_mxfp8(settings: JsonObject) -> Quantization:
    _check_e4m3(settings)
    settings.only("scale_fmt", "ue8m0")
    settings.only("weight_block_size", list(MX_BLOCK))
    settings.only("moe_quant_algo", "NVFP4")
    settings.only("moe_quant_format", "nvfp4-pack-quantized")
    mxfp8, nvfp4 = Scheme("mxfp8", MX_BLOCK), Scheme("nvfp4-pack-quantized", NVFP4_BLOCK)
    experts = nvfp4 if "moe_quant_algo" in settings else mxfp8
    settings.only("group_size", experts.block[1])
    return Quantization.of("mxfp8", {anywhere("experts"): experts, EVERY: mxfp8})


def _check_e4m3(settings: JsonObject) -> None:
    settings.only("fmt", "float8_e4m3fn", "e4m3")
    settings.only("activation_scheme", "dynamic")
