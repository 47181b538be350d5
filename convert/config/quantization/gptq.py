"""The settings of AutoGPTQ and GPTQModel, and of auto-round, which packs as they do or as AWQ does."""

from collections.abc import Mapping
from dataclasses import replace

from convert.config.json_object import JsonObject, agreed
from convert.config.quantization.scheme import EVERY, PATTERN, Quantization, Scheme, Targets, anywhere, group_block

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": ("gptq", 1),
    "auto_round:gptqmodel": ("gptq", 0),
    "auto_round": ("gptq", 0),
    "auto_round:auto_awq": ("awq", 0),
}


def parse(settings: JsonObject) -> Quantization:
    labels = {}
    for key in filter(settings.__contains__, ("checkpoint_format", "format")):
        settings.only(key, *_ZERO_OFFSETS)
        labels[settings.describe(key)] = _ZERO_OFFSETS[settings.get(key)]
    for key in ("is_marlin_format", "lm_head", "rotation", "adapter"):
        settings.only(key, False)
    settings.only("pack_dtype", "int32")
    dynamic = settings.section("dynamic")
    overrides = {PATTERN + key.removeprefix("+:"): dynamic.section(key) for key in dynamic if key[:2] != "-:"}
    skipped = [PATTERN + key[2:] for key in dynamic if key[:2] == "-:"]
    skipped += map(anywhere, settings.strings("modules_to_not_convert"))
    usual = Scheme("gptq", (1, 128), zero_offset=agreed(labels) if labels else 1)
    return Quantization.of("gptq", _targets(usual, settings, overrides), skipped=skipped)


def parse_auto_round(settings: JsonObject) -> Quantization:
    settings.only("packing_format", *_AUTO_ROUND_PACKINGS)
    settings.only("rotation_config", {})
    format, offset = _AUTO_ROUND_PACKINGS[settings.get("packing_format", "auto_round:auto_gptq")]
    extra = settings.section("extra_config")
    overrides = {PATTERN + key if "*" in key else key: extra.section(key) for key in extra}
    skipped = [target for target, override in overrides.items() if override.integer("bits", 4) >= 16]
    overrides = {target: overrides[target] for target in overrides if overrides[target].integer("bits", 4) < 16}
    usual = Scheme(format, (1, 128), zero_offset=offset)
    return Quantization.of("auto-round", _targets(usual, settings, overrides), skipped=skipped)


def _targets(usual: Scheme, settings: JsonObject, overrides: Mapping[str, JsonObject]) -> Targets:
    """The tensors do not show symmetry or act-order, so if any module needs the general form, all take it."""
    usual = _overridden(usual, settings)
    targets = {target: _overridden(usual, override) for target, override in overrides.items()}
    targets.setdefault(EVERY, usual)
    symmetric = usual.format == "gptq" and all(scheme.symmetric for scheme in targets.values())
    act_order = any(scheme.act_order for scheme in targets.values())
    return {target: replace(scheme, symmetric=symmetric, act_order=act_order) for target, scheme in targets.items()}


def _overridden(scheme: Scheme, settings: JsonObject) -> Scheme:
    settings.only("bits", 4)
    settings.only("data_type", "int")
    return replace(
        scheme,
        block=group_block(settings) if "group_size" in settings else scheme.block,
        symmetric=settings.flag("sym", scheme.symmetric),
        act_order=settings.flag("desc_act", scheme.act_order) and not settings.flag("static_groups", False),
    )
