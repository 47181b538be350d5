"""AutoAWQ's settings."""

from convert.config.json_object import JsonObject
from convert.config.quantization.scheme import EVERY, Quantization, Scheme, anywhere, group_block


def parse(settings: JsonObject) -> Quantization:
    settings.only("bits", 4)
    settings.only("zero_point", True)
    for key in ("version", "format"):
        settings.only(key, "gemm", "GEMM")
    settings.only("backend", "autoawq", "auto")
    scheme = Scheme("awq", group_block(settings, 128), symmetric=False)
    skipped = [anywhere(name) for name in settings.strings("modules_to_not_convert")]
    return Quantization.of("awq", {EVERY: scheme}, skipped=skipped)
