"""The settings of compressed-tensors, which llm-compressor writes."""

from convert.config.json_object import JsonObject
from convert.config.quantization.scheme import (
    EVERY,
    MX_BLOCK,
    NVFP4_BLOCK,
    WHOLE,
    Quantization,
    Scheme,
    Targets,
    group_block,
    read_block,
)

_FORMATS = {
    ("int", 4): ("pack-quantized",),
    ("float", 4): ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    ("float", 8): ("float-quantized", "naive-quantized", "mxfp8-quantized"),
}


def parse(settings: JsonObject) -> Quantization:
    settings.only("quantization_status", "compressed", "frozen")
    settings.section("sparsity_config").only("format", "dense")
    _refuse_online_transforms(settings.section("transform_config").section("config_groups"))
    groups = settings.section("config_groups")
    targets: Targets = {}
    schemes = []
    for group in map(groups.section, groups):
        if "weights" in group:
            schemes.append(_scheme(group.section("weights"), group if "format" in group else settings))
            targets |= {EVERY if target == "Linear" else target: schemes[-1] for target in group.strings("targets")}
    return Quantization.of("compressed-tensors", targets, *schemes, skipped=settings.strings("ignore"))


def _scheme(weights: JsonObject, packing: JsonObject) -> Scheme:
    weights.only("type", "int", "float")
    kind = weights.get("type", "int")
    weights.only("num_bits", *(bits for each, bits in _FORMATS if each == kind))
    bits = weights.integer("num_bits")
    packing.only("format", *_FORMATS[kind, bits], "mixed-precision")
    weights.only("dynamic", False)
    weights.only("actorder", False, "weight", "static", *(True, "group", "dynamic") * (kind == "int"))
    strategy = weights.get("strategy", "group" if "group_size" in weights else "tensor")
    if kind == "int":
        weights.only("strategy", "group", "channel")
        block = (1, WHOLE) if strategy == "channel" else group_block(weights)
        act_order = weights.get("actorder", False) in (True, "group", "dynamic")
        return Scheme("pack-quantized", block, weights.flag("symmetric", True), act_order)

    weights.only("symmetric", True)
    if bits == 4:
        weights.only("strategy", "group", "tensor_group")
        nvfp4 = strategy == "tensor_group" or packing.get("format", "") == "nvfp4-pack-quantized"
        scheme = Scheme("nvfp4-pack-quantized", NVFP4_BLOCK) if nvfp4 else Scheme("mxfp4-pack-quantized", MX_BLOCK)
        weights.only("group_size", scheme.block[1])
        return scheme
    weights.only("strategy", "tensor", "channel", "block", "group")
    if strategy == "group":
        weights.only("group_size", MX_BLOCK[1])
        return Scheme("mxfp8-quantized", MX_BLOCK)
    if strategy == "block":
        return Scheme("float-quantized", read_block(weights, "block_structure"))
    return Scheme("float-quantized", (1 if strategy == "channel" else WHOLE, WHOLE))


def _refuse_online_transforms(groups: JsonObject) -> None:
    """A rotation of weights is already in the files. One of activations would have to run with the model."""
    for group in map(groups.section, groups):
        for use in group.sections("apply"):
            use.only("location", "weight_input", "weight_output")
