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
from pallas_kernels.common.launches import computed_once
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
    filtered = (options.temperature >= GREEDY_BELOW) & ((options.top_k > 0) | (options.top_p < 1))
    return draw(_unless_idle(filtered.any(), lambda: truncate(logits, options), logits), keys, options)


def truncate(logits: Logits, options: Options) -> Logits:
    """With minus infinity for the tokens that top-k and top-p drop."""
    scaled = _scaled(logits, options)
    return jnp.where(scaled < _cut_off(scaled, options)[:, None], -jnp.inf, logits)


def draw(logits: Logits, keys: PRNGKeyArray, options: Options) -> Int[Array, " rows"]:
    best, greedy = logits.argmax(-1), options.temperature < GREEDY_BELOW
    drawn = _unless_idle(~greedy.all(), lambda: jax.vmap(_draw)(keys, _scaled(logits, options)), best)
    # A maximum may skip NaN on some backends, so look for it separately.
    sound = jnp.isfinite(logits.max(-1)) & ~jnp.isnan(logits).any(-1)
    return jnp.where(sound, jnp.where(greedy, best, drawn), NO_TOKEN).astype(jnp.int32)


@with_cpu_form(lax.top_k)
def best_tokens(logits: Logits, count: int) -> tuple[Float32[Array, "rows count"], Int[Array, "rows count"]]:
    """`lax.top_k`, for which a GPU would sort the whole vocabulary. The best tokens lie in the best groups."""
    groups = _in_groups(logits)
    chosen = jnp.sort(lax.top_k(groups.max(-1), min(count, groups.shape[1]))[1])
    values, places = lax.top_k(jnp.take_along_axis(groups, chosen[..., None], axis=1).reshape(len(logits), -1), count)
    return values, jnp.take_along_axis(chosen, places // GROUP, axis=1) * GROUP + places % GROUP


@with_cpu_form(lambda needed, work, otherwise: lax.cond(needed, work, lambda: otherwise))
def _unless_idle(needed: Bool[Array, ""], work: Callable[[], Array], otherwise: Array) -> Array:
    """Work that is harmless where it is not `needed`. A GPU could only skip it by asking the host."""
    return work()


def _scaled(logits: Logits, options: Options) -> Logits:
    """After the temperature and min-p, with the best at zero."""
    temperature = jnp.where(options.temperature < GREEDY_BELOW, 1, options.temperature)
    scaled = (logits - logits.max(-1, keepdims=True)) / temperature[:, None]
    return jnp.where(scaled < jnp.log(options.min_p)[:, None], -jnp.inf, scaled)


def _cut_off(scaled: Logits, options: Options) -> Float32[Array, " rows"]:
    """The least logit that top-k and then top-p keep. Any that tie with it stay too."""
    by_count, by_mass = options.top_k > 0, options.top_p < 1

    def search(candidates: Float32[Array, "rows candidates"]) -> Float32[Array, " rows"]:
        def top_k() -> Array:
            return _reach(candidates, jnp.ones_like(candidates), options.top_k.astype(jnp.float32))

        def top_p() -> Array:
            mass = jnp.where(scaled >= least[:, None], jnp.exp(scaled), 0).sum(-1)
            return jnp.maximum(least, _reach(candidates, jnp.exp(candidates), options.top_p * mass))

        least = jnp.full(len(scaled), -jnp.inf, jnp.float32)
        least = jnp.where(by_count, _unless_idle(by_count.any(), top_k, least), least)
        return jnp.where(by_mass, _unless_idle(by_mass.any(), top_p, least), least)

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

    No logit is above zero, so the bits of its size order the tokens as integers do. Finding the cut-off a digit at a
    time takes one pass for each, which is much cheaper than sorting 200,000 tokens.
    """
    distance, (bits, unroll) = lax.bitcast_convert_type(jnp.abs(scaled), jnp.uint32), _digit()
    digits = jnp.arange(2**bits, dtype=jnp.uint32)

    def refine(_: Array, edges: UInt32[Array, "rows digits"]) -> Array:
        """From the distances that each value of one digit stands for, to the same for the next digit."""
        edges = computed_once(edges)  # Then every pass is the same kernel, which is compiled once.
        nearer = [jnp.where(distance < edges[:, digit, None], weights, 0) for digit in range(1, len(digits))]
        # As one reduction, the sums for all of a digit's values share one read.
        sums = lax.reduce(nearer, [np.float32(0)] * len(nearer), lambda a, b: list(map(jnp.add, a, b)), [1])
        digit, unit = sum((each < target).astype(jnp.uint32) for each in sums), edges[:, 1] - edges[:, 0]
        return (edges[:, 0] + digit * unit)[:, None] + digits * (unit >> bits)[:, None]

    first = jnp.broadcast_to(digits << (32 - bits), (len(target), len(digits)))
    limit = lax.fori_loop(0, 32 // bits, refine, first, unroll=unroll)[:, 0]
    return -lax.bitcast_convert_type(jnp.minimum(limit, np.float32(np.inf).view(np.uint32)), jnp.float32)


@with_cpu_form(lambda: (1, False))
def _digit() -> tuple[int, bool]:
    """Its bits, and whether the loop over digits is unrolled. A CPU pays for each sum, and a GPU for each launch."""
    return 4, True


def _in_groups(logits: Float32[Array, "*rows vocab"]) -> Float32[Array, "*rows groups size"]:
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % GROUP)]
    return jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*logits.shape[:-1], -1, GROUP)


def _draw(key: PRNGKeyArray, scaled: Float32[Array, " vocab"]) -> Int[Array, ""]:
    """A group by its total probability, then a token within it, which takes far fewer random numbers than tokens."""
    groups = _in_groups(scaled)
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
