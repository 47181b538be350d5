"""The settings of NVIDIA's ModelOpt. Its `config_groups` look like compressed-tensors', and mean other tensors."""

from convert.config.json_object import JsonObject
from convert.config.quantization.scheme import EVERY, MX_BLOCK, NVFP4_BLOCK, WHOLE, Quantization, Scheme, wildcard

_NVFP4 = Scheme("modelopt-nvfp4", NVFP4_BLOCK)
_ALGORITHMS = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "MXFP8": Scheme("mxfp8", MX_BLOCK),
    "FP8": Scheme("float-quantized", (WHOLE, WHOLE)),
}


def parse(settings: JsonObject) -> Quantization:
    settings.only("quant_algo", *_ALGORITHMS, "MIXED_PRECISION")
    if settings.get("quant_algo") == "MIXED_PRECISION":
        settings.require("quantized_layers")
        layers = settings.section("quantized_layers")
        targets = {wildcard(name): _scheme(layers.section(name)) for name in layers}
    else:
        targets = {EVERY: _scheme(settings)}
    # MXFP8's scales have MiniMax's name where they came from its release, and otherwise ModelOpt's own.
    renamed = [Scheme("mxfp8-quantized", MX_BLOCK)] * (_ALGORITHMS["MXFP8"] in targets.values())
    skipped = [wildcard(name) for key in ("exclude_modules", "ignore") for name in settings.strings(key)]
    return Quantization.of("modelopt", {**targets}, *renamed, skipped=skipped)


def _scheme(settings: JsonObject) -> Scheme:
    settings.only("quant_algo", *_ALGORITHMS)
    settings.only("pre_quant_scale", False)
    if (scheme := _ALGORITHMS[settings.get("quant_algo")]) == _NVFP4:
        settings.only("group_size", NVFP4_BLOCK[1])
    return scheme
