"""The checks that what must be float32 really is. They judge values against float64, since a dtype can be cast back."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float64

from convert.config.model import ModelConfig
from minimax_jax.loading.prepare import PreparedModel
from minimax_jax.model.cache import LayerCaches, allocate
from minimax_jax.verify.checks import limits
from minimax_jax.verify.checks.slopes import count_frozen, exact_slopes
from minimax_jax.verify.metrics import narrow_share, percent
from minimax_jax.verify.report import Check
from minimax_jax.verify.trace import Feeder, Trace
from minimax_jax.verify.variants import read_whole

_NO_LIGHTNING = "no lightning layers"


def check_decay(feeder: Feeder, config: ModelConfig) -> Check:
    """Measure every head's decay factor in the very programs that ran the text."""
    everywhere = _lightning_layers(config, config.num_layers)
    if not (layers := _lightning_layers(config, len(feeder.described))):
        return Check.skipped("decay", _NO_LIGHTNING)
    exact = np.exp(-exact_slopes(config.num_heads, layers, config.num_layers))
    factors, noise = np.stack([_measure_decay(feeder, layers, decode) for decode in (False, True)], axis=1)
    error = np.nan_to_num(np.abs(factors - exact), nan=np.inf)
    # A state that is rounded blurs the measurement, and is the next check's finding.
    wrong = ~(error <= limits.DECAY + 6 * noise)

    frozen = count_frozen(exact_slopes(config.num_heads, everywhere, config.num_layers))
    heads = len(everywhere) * config.num_heads
    finding = f"within {error.max():.1e} of exact (limit {limits.DECAY:g})"
    if wrong.any():
        phase, layer, head = np.unravel_index(np.where(wrong, error, -1).argmax(), error.shape)
        finding = (
            f"{wrong.any(axis=0).sum()} heads are off: in {('prefill', 'decoding')[phase]}, head {head} of layer "
            f"{layers[layer]} decays by {factors[phase, layer, head]:.6f}, not {exact[layer, head]:.6f}"
        )
    elif error.max() > limits.DECAY:
        finding = f"within {error.max():.1e} of exact, which is as finely as this state can show"
    finding += f"; {frozen:,} of {heads:,} heads would stop decaying in bfloat16"
    figures = {"error": error.max(), "limit": limits.DECAY, "frozen_in_bfloat16": frozen, "heads": heads}
    return Check.judged("decay", not wrong.any(), finding, **figures)


def _lightning_layers(config: ModelConfig, count: int) -> list[int]:
    return [layer for layer, mixer in enumerate(config.mixers[:count]) if mixer == "lightning"]


def _measure_decay(feeder: Feeder, layers: list[int], decode: bool) -> Float64[np.ndarray, "2 layers heads"]:
    """The factors and their standard errors.

    A step is linear in a layer's own state. So a planted state leaves `decay * planted` more than one of zeros does.
    """

    def step(planted: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        feeder.caches = ()  # There is no room for two.
        caches: list[Any] = list(allocate(feeder.described))
        for layer, state in planted.items():
            pool = caches[layer]
            caches[layer] = jax.device_put(np.broadcast_to(state, pool.shape).astype(pool.dtype), pool.sharding)
        feeder.caches = tuple(caches)
        # A lone token would be decoded even in a mixed step.
        feeder.step(1, 1 + tokens, decode=decode)
        return states_of(feeder.caches, feeder.slot)

    tokens = 1 if decode else min(2, feeder.chunk)
    from_zeros, found = step({}), []
    for layer in layers:
        # Large enough to drown the rounding of one token's update, and small enough for float16.
        planted = np.random.RandomState(layer).uniform(256, 512, from_zeros[layer].shape).astype(np.float32)
        left = step({layer: planted})[layer].astype(np.float64) - from_zeros[layer]
        ratios = (np.abs(left / planted) ** (1 / tokens)).reshape(len(planted), -1)
        found.append((ratios.mean(axis=1), ratios.std(axis=1) / np.sqrt(ratios.shape[1])))
    return np.stack(found, axis=1)


def states_of(caches: LayerCaches, slot: int) -> dict[int, np.ndarray]:
    """One sequence's lightning states, by layer."""
    return {layer: np.asarray(pool)[slot] for layer, pool in enumerate(caches) if isinstance(pool, jax.Array)}


def check_state(states: Mapping[str, Mapping[int, np.ndarray]]) -> Check:
    """`states` holds what each phase left at the end of the text."""
    arrays = {f"layer {layer} after {phase}": state for phase in states for layer, state in states[phase].items()}
    return _check_wide("state", arrays) if arrays else Check.skipped("state", _NO_LIGHTNING)


def check_logits(runs: Mapping[str, Trace]) -> Check:
    return _check_wide("logits", {phase: run.logits for phase, run in runs.items()})


def _check_wide(name: str, arrays: Mapping[str, np.ndarray]) -> Check:
    shares = {place: narrow_share(array) for place, array in arrays.items()}
    place = max(shares, key=shares.__getitem__)
    share, dtype = shares[place], arrays[place].dtype.name
    finding = f"{dtype}, and {percent(share)} of the values fit in 16 bits (limit {percent(limits.NARROW_SHARE)})"
    if not (passed := share <= limits.NARROW_SHARE):
        finding = f"rounded to 16 bits in {place}: {finding}"
    return Check.judged(name, passed, finding, dtype=dtype, narrow_share=share, limit=limits.NARROW_SHARE)


def check_router(runs: Mapping[str, Trace], prepared: PreparedModel) -> Check:
    """Route the inputs that each router really got again, in float64 and with the weights from the files."""
    config, routes = prepared.source.config, [run.routes for run in runs.values() if run.routes]
    if not routes:
        return Check.skipped("router", "no layer routes")
    inputs, chosen, weights = (np.concatenate(column) for column in zip(*routes, strict=True))
    errors = {}
    for index, layer in enumerate(
        each for each in range(prepared.layers or config.num_layers) if each not in config.dense_layers
    ):
        name = f"layers.{layer}.block_sparse_moe"
        weight = read_whole(prepared.source, f"{name}.gate.weight").astype(np.float64)
        bias = (
            read_whole(prepared.source, f"{name}.e_score_correction_bias").astype(np.float64)
            if config.router_bias
            else 0.0
        )
        # Whatever made an input infinite is not this router's doing.
        finite = np.isfinite(inputs[:, index]).all(axis=-1)
        logits = inputs[finite, index].astype(np.float64) @ weight.T
        errors[layer] = _routing_error(config, logits, bias, chosen[finite, index], weights[finite, index])

    layer, narrow = max(errors, key=errors.__getitem__), narrow_share(inputs)
    finding = f"routing weights and choices are within {errors[layer]:.1e} of float64's (limit {limits.ROUTER:g})"
    if errors[layer] > limits.ROUTER:
        finding = f"layer {layer} routes {errors[layer]:.1e} from float64's (limit {limits.ROUTER:g})"
    elif narrow > limits.NARROW_SHARE:
        finding = f"its input is rounded: {percent(narrow)} of the values fit in 16 bits"
    passed = errors[layer] <= limits.ROUTER and narrow <= limits.NARROW_SHARE
    return Check.judged("router", passed, finding, error=errors[layer], limit=limits.ROUTER, narrow_share=narrow)


def _routing_error(
    config: ModelConfig, logits: np.ndarray, bias: np.ndarray | float, chosen: np.ndarray, weights: np.ndarray
) -> float:
    """The most by which a routing weight is off, or a chosen expert falls short of one that was passed over."""
    normaliser = (
        np.logaddexp.reduce(logits, -1, keepdims=True) if config.router == "softmax" else np.logaddexp(logits, 0)
    )
    scores = np.exp(logits - normaliser)
    picked = np.take_along_axis(scores, chosen, axis=-1)
    ranked = scores + bias
    shortfall = np.sort(ranked)[:, -config.experts_per_token, None] - np.take_along_axis(ranked, chosen, axis=-1)
    error = np.maximum(np.abs(picked / picked.sum(-1, keepdims=True) - weights), shortfall)
    return float(np.nan_to_num(error, nan=np.inf).max(initial=0))
