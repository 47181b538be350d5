"""The results as Markdown tables."""

from collections.abc import Iterable

from benchmarks.cpu.machine import Limits, decode_bytes, prefill_flops
from benchmarks.cpu.profiling import OPS
from benchmarks.cpu.race import BATCH, COLUMNS, OURS, SHORT_PROMPT, Result
from benchmarks.cpu.shapes import Shape
from convert.config.dialects import parse_config

GIB = 2**30


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    head, *body = (f"| {' | '.join(row)} |" for row in (names, *rows))
    return "\n".join([head, "|" + "---|" * len(names), *body]) + "\n"


def speeds(results: list[tuple[Shape, Result]]) -> str:
    """Tokens a second, and in brackets ours over the peer's."""
    rows = []
    for shape, result in results:
        ours = result.entries[OURS].medians
        for name, entry in result.entries.items():
            ratios = ["" if name == OURS else f" ({a / b:.2f}x)" for a, b in zip(ours, entry.medians, strict=True)]
            rates = [f"{rate:.0f}{ratio}" for rate, ratio in zip(entry.medians, ratios, strict=True)]
            gap = "" if name == OURS else f"{entry.logit_gap:.1%}"
            rows.append([shape.name, name, *rates, f"{entry.peak_bytes / GIB:.2f}", gap])
        rows += [[shape.name, name, f"missing: {why}", *[""] * 4] for name, why in result.missing.items()]
    return table(["Shape", "Run by", *COLUMNS, "Peak GiB", "Logits from ours"], rows)


def settings(results: list[tuple[Shape, Result]]) -> str:
    rows = [
        [shape.name, name, *(", ".join(f"{key}={value}" for key, value in each.items()) for each in entry.settings)]
        for shape, result in results
        for name, entry in result.entries.items()
        if name != OURS
    ]
    return table(["Shape", "Best settings of", *COLUMNS], rows)


def own_figures(results: list[tuple[Shape, Result]], limits: Limits) -> str:
    def column(shape: Shape, result: Result) -> dict[str, str]:
        (prefill, decode, batch), config = result.entries[OURS].medians, parse_config(shape.raw)
        (cold, warm), (weights, cache), bandwidth = result.first_token_seconds, result.held_bytes, limits[0]
        alone, together = (sum(each.values()) for each in _reads(shape))
        return {
            "Prefill, share of the FLOP limit": f"{prefill * prefill_flops(config, shape.prompt) / limits.flops:.0%}",
            "Decode, share of the bandwidth": f"{decode * alone / bandwidth:.0%}",
            "Batch 16, share of the bandwidth": f"{batch / BATCH * together / bandwidth:.0%}",
            "Steps at batch 16 after which the device waits for the host": f"{result.idle_steps:.0%}",
            "Process start to first token, cold and warm, s": f"{cold:.1f}, {warm:.1f}",
            "Weights and cache, GiB": f"{weights / GIB:.2f}, {cache / GIB:.2f}",
        }

    columns = [column(*pair) for pair in results]
    rows = ([label, *(each[label] for each in columns)] for label in columns[0])
    return table([OURS, *(shape.name for shape, _ in results)], rows)


def profiles(results: list[tuple[Shape, Result]], limits: Limits) -> str:
    """Each op's share of a decode step, and in brackets the GB/s at which it reads."""
    rows = []
    for shape, result in results:
        for batch, seconds, read in zip((1, BATCH), result.profiles, _reads(shape), strict=True):
            step = sum(seconds.values())
            rates = {op: f" ({size / seconds[op] / 1e9:.0f})" for op, size in read.items() if seconds[op]}
            shares = (f"{seconds[op] / step:.0%}{rates.get(op, '')}" for op in OPS)
            rows.append([f"{shape.name}, batch {batch}", f"{1000 * step:.1f}", *shares])
    return table([f"Share (GB/s, of {limits.bytes_per_second / 1e9:.0f})", "Step, ms", *OPS], rows)


def _reads(shape: Shape) -> list[dict[str, float]]:
    return [decode_bytes(shape.config, shape.prompt, 1), decode_bytes(shape.config, SHORT_PROMPT, BATCH)]
