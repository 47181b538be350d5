"""A case's times set against the machine's limits and its target, and told in lines of text."""

from collections.abc import Iterator

from benchmarks.gpu_check.case import Case
from benchmarks.gpu_check.workers import Result


def heading(machine: Result) -> str:
    limits = (
        f"{machine['device']}, jax {machine['jax']}. Measured limits: {machine['bytes_per_second'] / 1e9:,.0f} GB/s, "
        f"{machine['flops'] / 1e12:.3g} TFLOP/s in bfloat16, {machine['fp8_flops'] / 1e12:.3g} in FP8."
    )
    warning = "\nINTERPRETED: there is no GPU, so the sizes are tiny and the times say nothing of the kernels' speed."
    return limits + warning * machine["interpreted"]


def rate(case: Case, result: Result, machine: Result) -> Result:
    """Add the shares of the limits, each rival's time over ours, and whether the target is met."""
    if "pallas" not in result:
        return result
    ms = result["pallas"]["ms"]
    shares = {
        "bandwidth": 1000 * case.bytes / machine["bytes_per_second"] / ms,
        "FLOP limit": 1000 * case.flops / machine["fp8_flops" if case.fp8 else "flops"] / ms,
    }
    ratios = {name: rival["ms"] / ms for name, rival in result["rivals"].items() if "ms" in rival}
    targets = {}
    if case.target_ms:
        targets[f"{case.target_ms} ms"] = ms <= case.target_ms
    if case.target_bandwidth:
        targets[f"{case.target_bandwidth:.0%} of bandwidth"] = shares["bandwidth"] >= case.target_bandwidth
    return result | {"shares": shares, "ratios": ratios, "targets": targets}


def lines(name: str, result: Result) -> Iterator[str]:
    verdict = "FAILED" if "failed" in result else "skipped" if "skipped" in result else "ok"
    detail = result.get("failed") or result.get("skipped") or f"error {result['error']:.2g}"
    yield f"{verdict:<8}{name}: {detail}"
    if "shares" not in result:
        return
    limit, share = max(result["shares"].items(), key=lambda item: item[1])
    targets = "".join(f"; target {text} {'met' if met else 'MISSED'}" for text, met in result["targets"].items())
    yield _time("Pallas", result["pallas"]) + f"{share:.0%} of the {limit}{targets}"
    for rival, times in result["rivals"].items():
        if "ms" in times:
            yield _time(rival, times) + f"{result['ratios'][rival]:.2f} times ours"
        else:
            yield f"{'':10}{rival:<28}not timed: {times['missing']}"


def _time(who: str, times: Result) -> str:
    return f"{'':10}{who:<28}{times['ms']:10.3f} ms  "
