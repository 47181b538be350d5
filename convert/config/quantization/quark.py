"""The settings of AMD's Quark."""

from convert.config.json_object import JsonObject
from convert.config.quantization.scheme import EVERY, MX_BLOCK, WHOLE, Quantization, Scheme, wildcard


def parse(settings: JsonObject) -> Quantization:
    settings.section("export").only("weight_format", "real_quantized")
    settings.only("layer_type_quant_config", {})
    for algorithm in settings.sections("algo_config"):
        # These would rotate activations as the model runs.
        for key in ("online_r1_rotation", "r3", "r4"):
            algorithm.only(key, False)
    settings.require("global_quant_config")
    layers = settings.section("layer_quant_config")
    targets = {wildcard(name): _scheme(layers.section(name)) for name in layers}
    targets[EVERY] = _scheme(settings.section("global_quant_config"))
    return Quantization.of("quark", targets, skipped=[wildcard(name) for name in settings.strings("exclude")])


def _scheme(layer: JsonObject) -> Scheme | None:
    if not (weight := layer.section("weight")):
        return None
    weight.only("dtype", "fp4", "fp8_e4m3")
    weight.only("is_dynamic", False)
    if weight.get("dtype") == "fp8_e4m3":
        weight.only("qscheme", "per_tensor", "per_channel")
        if weight.get("qscheme") == "per_tensor":
            return Scheme("float-quantized", (WHOLE, WHOLE))
        weight.only("ch_axis", 0)
        return Scheme("float-quantized", (1, WHOLE))
    weight.only("qscheme", "per_group")
    weight.only("ch_axis", -1, 1)
    weight.only("group_size", MX_BLOCK[1])
    weight.only("scale_format", "e8m0")
    return Scheme("quark-mxfp4", MX_BLOCK)
