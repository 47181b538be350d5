"""The checks that compare two runs."""

from collections.abc import Mapping, Sequence

import numpy as np

from convert.config.model import Mixer
from minimax_jax.verify.checks import limits
from minimax_jax.verify.checks.limits import Tolerance
from minimax_jax.verify.metrics import Errors, percent
from minimax_jax.verify.report import Check
from minimax_jax.verify.trace import Trace

Phases = Mapping[str, Errors]
"""The errors of "prefill" and of "decode"."""


def check_phase(phase: str, errors: Errors, tolerance: Tolerance) -> Check:
    kl = errors.kl.mean()
    finding = (
        f"error {percent(errors.worst)} (limit {percent(tolerance.error)}), KL {kl:.2g} (limit {tolerance.kl:g}), "
        f"top-1 {percent(errors.top1.mean())}"
    )
    if len(broken := errors.positions[~np.isfinite(errors.error)]):
        finding = f"the logits are not finite, first at position {broken[0]}"
    passed = errors.worst <= tolerance.error and kl <= tolerance.kl
    figures = {"error": errors.worst, "limit": tolerance.error, "kl": kl, "kl_limit": tolerance.kl}
    return Check.judged(phase, passed, finding, **figures, top1=errors.top1.mean())


def check_drift(errors: Phases) -> Check:
    prefill, decode = (errors[phase].windows[-1].error for phase in ("prefill", "decode"))
    limit = max(limits.DRIFT * prefill, limits.FLOAT32_NOISE)
    finding = f"decoding ends {percent(decode)} off, and prefill {percent(prefill)} (limit {percent(limit)})"
    return Check.judged("drift", decode <= limit < np.inf, finding, decode=decode, prefill=prefill, limit=limit)


def check_layers(errors: Phases, mixers: Sequence[Mixer], tolerance: Tolerance) -> Check:
    by_layer = _by_layer(errors)
    first, worst = _first_over(by_layer, tolerance.error), int(by_layer.argmax())
    shown = worst if first is None else first
    opening = "none diverges; the furthest is" if first is None else "the first to diverge is"
    figure = f"error {percent(by_layer[shown])} (limit {percent(tolerance.error)})"
    finding = f"{opening} layer {shown} ({mixers[shown]}), {figure}"
    return Check.judged("layers", first is None, finding, first=first, errors=by_layer, limit=tolerance.error)


def check_routing(runs: Mapping[str, Trace], reference: Trace, tolerance: Tolerance) -> Check:
    if not reference.choices.experts:
        return Check.skipped("routing", "no layer routes")
    shares = {phase: _flipped(run.choices.experts, reference.choices.experts) for phase, run in runs.items()}
    return _check_flips("routing", shares, tolerance.routing)


def check_blocks(runs: Mapping[str, Trace], reference: Trace, tolerance: Tolerance) -> Check:
    if not any((blocks >= 0).all(-1).any() for blocks in reference.choices.blocks.values()):
        return Check.skipped("blocks", "no layer has more blocks than it may choose")
    shares = {phase: _flipped(run.choices.blocks, reference.choices.blocks) for phase, run in runs.items()}
    return _check_flips("blocks", shares, tolerance.blocks)


def _flipped(own: Mapping[int, np.ndarray], expected: Mapping[int, np.ndarray]) -> float:
    """The share of the reference's choices that a run would not have made, among tokens that had enough to choose."""
    missed = [
        (each[..., None] != own[layer][..., None, :]).all(-1)[(each >= 0).all(-1)] for layer, each in expected.items()
    ]
    return float(np.concatenate(missed).mean())


def _check_flips(name: str, shares: Mapping[str, float], limit: float) -> Check:
    finding = (
        f"{percent(shares['prefill'])} of choices differ in prefill, {percent(shares['decode'])} in decoding "
        f"(limit {percent(limit)})"
    )
    return Check.judged(name, max(shares.values()) <= limit, finding, **shares, limit=limit)


def check_twin(
    name: str, twin: str, difference: Phases, own_errors: Sequence[Phases], mixers: Sequence[Mixer]
) -> Check:
    """Two runs that differ in one setting should be no further apart than their rounding explains."""
    # The float32 run is sharded too and may share either run's fault, so only the smaller error is surely rounding.
    rounding = min(max(each.worst for each in phases.values()) for phases in own_errors)
    limit = max(limits.TWIN * rounding, limits.FLOAT32_NOISE)
    apart = {phase: each.worst for phase, each in difference.items()}
    passed = max(apart.values()) <= limit < np.inf
    finding = (
        f"{percent(apart['prefill'])} from {twin} in prefill, {percent(apart['decode'])} in decoding "
        f"(limit {percent(limit)})"
    )
    first = None if passed else _first_over(_by_layer(difference), limit)
    if first is not None:
        finding += f", first at layer {first} ({mixers[first]})"
    return Check.judged(name, passed, finding, **apart, limit=limit, first=first)


def check_transformers(errors: Errors, mixers: Sequence[Mixer], version: str) -> Check:
    limit = limits.TRANSFORMERS
    first = _first_over(errors.worst_by_layer, limit)
    finding = f"in float32, {percent(errors.worst)} from transformers {version} (limit {percent(limit)})"
    if first is not None:
        finding += f", first at layer {first} ({mixers[first]})"
        # A token that sees only itself gets its own value, whatever its score is.
        if mixers[first] != "lightning" and errors.layers[0, first] <= limit:
            finding += "; position 0 agrees, so suspect the scores: RoPE, the QK norm or the mask"
    passed = errors.worst <= limit and first is None
    figures = {"error": errors.worst, "limit": limit, "first": first, "last_position": errors.positions[-1]}
    return Check.judged("transformers", passed, finding, **figures)


def _by_layer(errors: Phases) -> np.ndarray:
    return np.max([each.worst_by_layer for each in errors.values()], axis=0)


def _first_over(errors: np.ndarray, limit: float) -> int | None:
    return next((layer for layer, error in enumerate(errors) if error > limit), None)
