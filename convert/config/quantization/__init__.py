"""How a config names the formats of its quantized weights: one file for each program that writes them."""

from collections.abc import Callable, Mapping
from typing import Any

from convert.config.json_object import JsonObject
from convert.config.quantization import awq, compressed_tensors, gptq, minimax, modelopt, quark
from convert.config.quantization.scheme import Quantization

METHODS: dict[str, Callable[[JsonObject], Quantization]] = {
    "fp8": minimax.parse_fp8,
    "mxfp8": minimax.parse_mxfp8,
    "awq": awq.parse,
    "gptq": gptq.parse,
    "auto-round": gptq.parse_auto_round,
    "compressed-tensors": compressed_tensors.parse,
    "modelopt": modelopt.parse,
    "quark": quark.parse,
}
QUANTIZATION_FILES = {"quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}
"""Those in which a method may keep its settings, beside config.json."""

_IN_BOTH = ("bits", "group_size", "sym", "desc_act", "checkpoint_format", "quant_algo")


def parse_quantization(settings: JsonObject, files: Mapping[str, Mapping[str, Any]] = {}) -> Quantization | None:
    """`files` has the contents of those of `QUANTIZATION_FILES` that are there."""
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else "")
    for name, contents in files.items():
        if method in ("", QUANTIZATION_FILES[name]):
            file, method = JsonObject(contents, name), QUANTIZATION_FILES[name]
            settings = settings.joined(file.section("quantization") or file, must_agree=_IN_BOTH)
    if not settings:
        return None
    settings.only("quant_method", *METHODS)
    return METHODS[settings.get("quant_method", method or None)](settings)
