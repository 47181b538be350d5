"""Results told in text: in full for a file, and briefly for the end of the output."""

from collections.abc import Iterator, Mapping

from benchmarks.gpu_check.workers import Result

LIMITS = "limits of bandwidth and arithmetic"
SUMMARY_CHARACTERS = 10_000
_STAGES = {"check": "Kernels against XLA", "model": "Whole models", "step": "Engine steps", "op": "Ops timed"}

Results = Mapping[str, Result]


def passed(result: Result) -> bool:
    return "failed" not in result and "skipped" not in result


def heading(machine: Result) -> str:
    if machine["interpreted"]:
        return f"INTERPRETED on a CPU, jax {machine['jax']}: the sizes are tiny and the times say nothing of a GPU's."
    return f"{machine['device']} with {machine['multiprocessors']} SMs, jax {machine['jax']}."


def verdict(name: str, result: Result) -> str:
    word = "FAILED" if "failed" in result else "skipped" if "skipped" in result else "ok"
    detail = result.get("failed") or result.get("skipped") or result.get("note")
    detail = detail or ("error" in result and f"error {result['error']:.2g}")
    return f"{word:<8}{name}" + (f": {detail}" if detail else "")


def in_full(machine: Result, results: Results) -> str:
    lines = [heading(machine), *_limits(results)]
    for name, result in results.items():
        lines += [verdict(name, result), *(f"{'':10}{line}" for line in _details(result, results))]
    return "\n".join(lines) + "\n"


def summary(machine: Result, results: Results) -> str:
    """What matters most comes first, since the end is dropped if it is too long."""
    lines = [heading(machine), *_limits(results)]
    for stage, title in _STAGES.items():
        if own := [result for name, result in results.items() if name.startswith(f"{stage} ")]:
            failed, skipped = (sum(key in result for result in own) for key in ("failed", "skipped"))
            lines.append(f"{title}: {sum(map(passed, own))} passed, {failed} failed, {skipped} skipped.")
    if any("skipped" in result for result in results.values()):
        lines.append("To run what is left, give results.json to --resume.")
    lines += [verdict(name, result)[:240] for name, result in results.items() if "failed" in result][:12]
    lines += [verdict(name, result) for name, result in results.items() if "note" in result and passed(result)]
    for name, result in results.items():
        if "ms_a_layer" in result:
            slowest = (f"{kernel[:24]} {each['ms']:.3f}" for kernel, each in [*result.get("profile", {}).items()][:3])
            lines.append(f"{name}: {', '.join([_step(result), *slowest])}")
    lines += [f"{name}: {_op(result, results)}" for name, result in results.items() if "pallas" in result]
    text = "\n".join(lines)
    return text if len(text) <= SUMMARY_CHARACTERS else text[: SUMMARY_CHARACTERS - 4].rpartition("\n")[0] + "\n..."


def _limits(results: Results) -> Iterator[str]:
    if "flops" in (limits := results.get(LIMITS, {})):
        yield (
            f"Measured limits: {limits['bytes_per_second'] / 1e9:,.0f} GB/s, {limits['flops'] / 1e12:.3g} TFLOP/s in "
            f"bfloat16, {limits['fp8_flops'] / 1e12:.3g} in FP8."
        )


def _details(result: Result, results: Results) -> Iterator[str]:
    if "pallas" in result:
        yield _op(result, results)
        yield from (
            f"{name} not timed: {each['missing']}" for name, each in result["rivals"].items() if "missing" in each
        )
    if "ms_a_layer" in result:
        yield f"{_step(result)}; a whole step of one layer takes {result['one_layer_step_ms']:.3f} ms"
        for kernel, each in result.get("profile", {}).items():
            yield f"{each['ms']:10.4f} ms {each['launches']:6.1f} x {kernel}"
    if "no_profile" in result:
        yield f"no profile: {result['no_profile']}"


def _step(result: Result) -> str:
    text = f"{result['ms_a_layer']:.3f} ms a layer"
    if profile := result.get("profile"):
        ms, launches = (sum(each[key] for each in profile.values()) for key in ("ms", "launches"))
        text += f" ({ms:.3f} in {launches:.0f} launches)"
    return text


def _op(result: Result, results: Results) -> str:
    """Its time, its share of the nearer limit, its targets, and each rival's time over its own."""
    ms, work, limits = result["pallas"]["ms"], result["work"], results.get(LIMITS, {})
    parts = [f"{ms:.3f} ms" + " by the wall clock" * (result["pallas"]["clock"] == "wall")]
    targets = {f"{work['target_ms']} ms": ms <= work["target_ms"]} if work["target_ms"] else {}
    if "flops" in limits:
        bandwidth = 1000 * work["bytes"] / limits["bytes_per_second"] / ms
        arithmetic = 1000 * work["flops"] / limits["fp8_flops" if work["fp8"] else "flops"] / ms
        parts.append(f"{bandwidth:.0%} of bandwidth" if bandwidth > arithmetic else f"{arithmetic:.0%} of FLOP/s")
        if share := work["target_bandwidth"]:
            targets[f"{share:.0%}"] = bandwidth >= share
    parts += [f"target {text} {'met' if met else 'MISSED'}" for text, met in targets.items()]
    parts += [f"{name} {rival['ms'] / ms:.2f}x" for name, rival in result["rivals"].items() if "ms" in rival]
    return ", ".join(parts)
