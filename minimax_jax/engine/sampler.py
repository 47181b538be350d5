"""Choosing tokens from logits, on the device. Every option is an array, so no value of one compiles anything."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int, PRNGKeyArray, UInt32

from minimax_jax.config.sampling import check_range
from minimax_jax.errors import InputError
from pallas_kernels.dispatch import with_cpu_form

Logits = Float32[Array, "rows vocab"]
Allowed = UInt32[Array, "rows vocab/32"]
"""A bit for each token, lowest first."""

NO_TOKEN = -1
"""What a row gets when its logits hold NaN or infinity, in place of an arbitrary token."""

# Dividing by less could overflow, and would leave only the best token anyway.
GREEDY_BELOW = 1e-5
# A stronger repetition penalty could overflow too, and would choose the same tokens.
STRONGEST = 1e20
SHORTLIST = 64
GROUP = 256


class Options(NamedTuple):
    temperature: Float32[Array, " rows"]
    top_p: Float32[Array, " rows"]
    top_k: Int[Array, " rows"]
    min_p: Float32[Array, " rows"]

    @classmethod
    def spread(cls, rows: int, *values: ArrayLike) -> "Options":
        """Check the four options, each a scalar or one value a row, and give every row its own."""
        for name, value in zip(cls._fields, values, strict=True):
            check_range(name, value)
            if np.shape(value) not in [(), (rows,)]:
                raise InputError(
                    f"{name} must be a scalar or have one value for each of {rows} rows, not shape {np.shape(value)}."
                )
        dtypes = (jnp.float32, jnp.float32, jnp.int32, jnp.float32)
        return cls(*(jnp.broadcast_to(jnp.asarray(v, d), (rows,)) for v, d in zip(values, dtypes, strict=True)))


def sample(
    logits: Float[ArrayLike, "batch vocab"],
    key: PRNGKeyArray,
    temperature: ArrayLike = 1.0,
    top_p: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    min_p: ArrayLike = 0.0,
) -> Int[Array, " batch"]:
    """Draw one token per row. Each option is a scalar or has one value per row, and temperature 0 is greedy.

    After the temperature come min-p, top-k and top-p, in that order. A row whose logits hold NaN gives -1.
    """
    logits = jnp.asarray(logits, jnp.float32)
    if logits.ndim != 2:
        raise InputError(f"logits must have shape [batch, vocab], not {list(logits.shape)}.")
    rows = logits.shape[0]
    return choose(logits, jax.random.split(key, rows), Options.spread(rows, temperature, top_p, top_k, min_p))


@jax.jit
def choose(logits: Logits, keys: PRNGKeyArray, options: Options) -> Int[Array, " rows"]:
    """Each row's token depends on that row's logits, key and options alone."""
    peak, best = logits.max(-1), logits.argmax(-1)
    greedy = options.temperature < GREEDY_BELOW

    def draw() -> Array:
        scaled = (logits - peak[:, None]) / jnp.where(greedy, 1, options.temperature)[:, None]
        scaled = jnp.where(scaled >= jnp.log(options.min_p)[:, None], scaled, -jnp.inf)
        filtered = (options.top_k > 0) | (options.top_p < 1)
        least = lax.cond(filtered.any(), lambda: _cut_off(scaled, options), lambda: jnp.full_like(peak, -jnp.inf))
        return jnp.where(greedy, best, jax.vmap(_draw)(keys, jnp.where(scaled >= least[:, None], scaled, -jnp.inf)))

    tokens = lax.cond(greedy.all(), lambda: best, draw)
    # A maximum may skip NaN on some backends, so look for it separately.
    return jnp.where(jnp.isfinite(peak) & ~jnp.isnan(logits).any(-1), tokens, NO_TOKEN).astype(jnp.int32)


def _cut_off(scaled: Logits, options: Options) -> Float32[Array, " rows"]:
    """The least logit that top-k and then top-p keep. Any that tie with it stay too."""
    by_count, by_mass = options.top_k > 0, options.top_p < 1

    def search(candidates: Float32[Array, "rows candidates"]) -> Float32[Array, " rows"]:
        def top_k(least: Array) -> Array:
            return _reach(candidates, jnp.ones_like(candidates), options.top_k.astype(jnp.float32))

        def top_p(least: Array) -> Array:
            mass = jnp.where(scaled >= least[:, None], jnp.exp(scaled), 0).sum(-1)
            return jnp.maximum(least, _reach(candidates, jnp.exp(candidates), options.top_p * mass))

        least = jnp.full(len(scaled), -jnp.inf, jnp.float32)
        for wanted, narrow in [(by_count, top_k), (by_mass, top_p)]:
            least = jnp.where(wanted, lax.cond(wanted.any(), narrow, lambda least: least, least), least)
        return least

    return _search_all(search, scaled, options)


def _search_shortlist(search: Callable[[Array], Array], scaled: Logits, options: Options) -> Float32[Array, " rows"]:
    """A CPU finds the best few in one pass, and nearly always they are all that is kept."""
    if scaled.shape[1] <= SHORTLIST:
        return search(scaled)
    least = search(lax.top_k(scaled, SHORTLIST)[0])
    settled = jnp.where(options.top_k > 0, options.top_k <= SHORTLIST, (options.top_p >= 1) | (least > -jnp.inf))
    return lax.cond(settled.all(), lambda: least, lambda: jnp.where(settled, least, search(scaled)))


@with_cpu_form(_search_shortlist)
def _search_all(search: Callable[[Array], Array], scaled: Logits, options: Options) -> Float32[Array, " rows"]:
    return search(scaled)


def _reach(scaled: Logits, weights: Logits, target: Float32[Array, " rows"]) -> Float32[Array, " rows"]:
    """The last of the fewest best logits whose weights reach `target`, or minus infinity if all of them fall short.

    No logit is above zero, so the bits of its size order the tokens as integers do. Finding the cut-off one bit at a
    time takes 31 sums, which is much cheaper than sorting 200,000 tokens.
    """
    distance = lax.bitcast_convert_type(jnp.abs(scaled), jnp.int32)

    def refine(step: Array, limit: Array) -> Array:
        wider = limit | (1 << (30 - step))
        return jnp.where(jnp.where(distance < wider[:, None], weights, 0).sum(-1) < target, wider, limit)

    limit = lax.fori_loop(0, 31, refine, jnp.zeros(target.shape, jnp.int32))
    return -lax.bitcast_convert_type(jnp.minimum(limit, np.float32(np.inf).view(np.int32)), jnp.float32)


def _draw(key: PRNGKeyArray, scaled: Float32[Array, " vocab"]) -> Int[Array, ""]:
    """A group by its total probability, then a token within it, which takes far fewer random numbers than tokens."""
    groups = jnp.pad(scaled, (0, -len(scaled) % GROUP), constant_values=-jnp.inf).reshape(-1, GROUP)
    noise = jax.random.gumbel(key, (len(groups) + GROUP,))
    group = jnp.argmax(jnp.log(jnp.exp(groups).sum(-1)) + noise[GROUP:])
    return group * GROUP + jnp.argmax(groups[group] + noise[:GROUP])


def restrict(logits: Logits, allowed: Allowed) -> Logits:
    bits = (allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)


class Penalties(NamedTuple):
    presence: Float32[Array, " rows"]
    frequency: Float32[Array, " rows"]
    repetition: Float32[Array, " rows"]


def penalize(
    logits: Logits, in_prompt: Bool[Array, "rows vocab"], generated: Int[Array, "rows vocab"], penalties: Penalties
) -> Logits:
    """Repetition counts the prompt and the reply; presence and frequency count the reply alone."""
    presence, frequency, repetition = (x[:, None] for x in penalties)
    scale = jnp.where(in_prompt | (generated > 0), jnp.clip(repetition, 1 / STRONGEST, STRONGEST), 1)
    return jnp.where(logits > 0, logits / scale, logits * scale) - frequency * generated - presence * (generated > 0)
