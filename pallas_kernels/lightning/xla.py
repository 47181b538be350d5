"""Lightning attention in plain XLA: the reference, and the path for CPUs and for GPUs other than Hopper."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.lightning.segments import Segments, Sequences, join, read_states, split, write_states
from pallas_kernels.lightning.tiles import TILES

# A GPU would otherwise round float32 operands to TF32.
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def decode(
    q: Float[Array, "B H D"],
    k: Float[Array, "B H D"],
    v: Float[Array, "B H D"],
    slopes: Float32[Array, " H"],
    pool: Float32[Array, "R H D D"],
    initial_index: Int32[Array, " B"],
    final_index: Int32[Array, " B"],
) -> tuple[Float32[Array, "B H D"], Float32[Array, "R H D D"]]:
    """One step of the recurrence for each row."""
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    state = read_states(pool, initial_index)
    # Near 1, exp(-slope) rounds the same way at every step and the error compounds. expm1 keeps those digits.
    state = state + jnp.expm1(-slopes)[:, None, None] * state + k[..., :, None] * v[..., None, :]
    return _einsum("bhd,bhde->bhe", q, state), write_states(pool, final_index, state)


def prefill(
    q: Float[Array, "T H D"],
    k: Float[Array, "T H D"],
    v: Float[Array, "T H D"],
    slopes: Float32[Array, " H"],
    pool: Float32[Array, "R H D D"],
    sequences: Sequences,
    *,
    decay_first: bool = True,
) -> tuple[Float32[Array, "T H D"], Float32[Array, "R H D D"]]:
    """The recurrence over packed sequences: full segments side by side, then each tail that has work to do.

    With `decay_first` false the state decays after each token's output instead of before, as its gradient does.
    """
    tokens = len(q)
    chunk = min(TILES.xla_chunk, tokens)
    length = TILES.xla_segment(tokens)
    full, tails = split(sequences, tokens, length)
    lag = int(decay_first)

    def run_full_segments() -> tuple[Float32[Array, "T H D"], Float32[Array, "2*N H D D"]]:
        def own_state(start: Int32[Array, ""]) -> Float32[Array, "H D D"]:
            return _own_state(_load(k, start, length, length), _load(v, start, length, length), slopes, length, lag)

        carries = join(full, jax.vmap(own_state)(full.starts), slopes, pool)

        def step(index: Int32[Array, ""], carry: tuple[Array, Array]) -> tuple[Array, Array]:
            out, states = carry
            starts = full.starts + index * chunk
            values, states = jax.vmap(lambda start, state: advance(start, chunk, state))(starts, states)
            return _store(out, starts, jnp.minimum(full.lengths, chunk), values), states

        out, _ = lax.fori_loop(0, length // chunk, step, (jnp.zeros(q.shape, jnp.float32), carries[full.carry_index]))
        return out, carries

    def advance(
        start: Int32[Array, ""], count: Int32[Array, ""] | int, state: Float32[Array, "H D D"]
    ) -> tuple[Float32[Array, "H C D"], Float32[Array, "H D D"]]:
        queries, keys, values = (_load(x, start, count, chunk) for x in (q, k, v))
        out = _outputs(queries, keys, values, slopes, state, lag)
        return out, _decay(slopes, jnp.reshape(count, (1, 1))) * state + _own_state(keys, values, slopes, count, lag)

    slots = len(full.starts)
    out, carries = jnp.zeros(q.shape, jnp.float32), jnp.zeros((2 * slots, *pool.shape[1:]), jnp.float32)
    if slots:
        out, carries = lax.cond(full.lengths[0] > 0, run_full_segments, lambda: (out, carries))

    busy = (tails.lengths > 0) | (tails.final_index >= 0)
    order = jnp.argsort(~busy)

    def run_tail(position: Int32[Array, ""], carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, pool = carry
        tail = Segments(*(column[order[position]] for column in tails))
        state = read_states(pool, tail.initial_index)
        if slots:
            state = jnp.where(tail.carry_index >= 0, carries[tail.carry_index], state)

        def step(index: Int32[Array, ""], carry: tuple[Array, Array]) -> tuple[Array, Array]:
            out, state = carry
            start, count = tail.starts + index * chunk, jnp.minimum(tail.lengths - index * chunk, chunk)
            values, state = advance(start, count, state)
            return _store(out, start, count, values), state

        out, state = lax.fori_loop(0, (tail.lengths + chunk - 1) // chunk, step, (out, state))
        return out, write_states(pool, tail.final_index, state)

    return lax.fori_loop(0, busy.sum(), run_tail, (out, pool))


def _decay(slopes: Float32[Array, " H"], steps: Int32[Array, "I J"]) -> Float32[Array, "H I J"]:
    """exp(-slope * steps), and zero for negative steps. No exponent is positive, so nothing overflows."""
    return jnp.where(steps >= 0, jnp.exp(-slopes[:, None, None] * jnp.maximum(steps, 0).astype(jnp.float32)), 0.0)


def _outputs(
    q: Float32[Array, "H C D"],
    k: Float32[Array, "H C D"],
    v: Float32[Array, "H C D"],
    slopes: Float32[Array, " H"],
    state: Float32[Array, "H D D"],
    lag: int,
) -> Float32[Array, "H C D"]:
    """A chunk's outputs: what its own tokens contribute, plus what the state entering it does."""
    position = jnp.arange(q.shape[1])[:, None]
    scores = _einsum("hid,hjd->hij", q, k) * _decay(slopes, position - position.T)
    return _einsum("hij,hje->hie", scores, v) + _einsum("hid,hde->hie", q, state) * _decay(slopes, position + lag)


def _own_state(
    k: Float32[Array, "H C D"],
    v: Float32[Array, "H C D"],
    slopes: Float32[Array, " H"],
    count: Int32[Array, ""] | int,
    lag: int,
) -> Float32[Array, "H D D"]:
    """The state that the first `count` tokens build out of zeros."""
    return _einsum("hjd,hje->hde", k * _decay(slopes, count - lag - jnp.arange(k.shape[1])[:, None]), v)


def _load(
    x: Float[Array, "T H D"], start: Int32[Array, ""], count: Int32[Array, ""] | int, size: int
) -> Float32[Array, "H C D"]:
    """`count` tokens from `start`, followed by zeros up to `size`."""
    position = jnp.arange(size)
    rows = jnp.where((position < count)[:, None, None], x.at[start + position].get(mode="clip"), 0)
    return rows.astype(jnp.float32).swapaxes(0, 1)


def _store(
    out: Float32[Array, "T H D"],
    start: Int32[Array, "*N"],
    count: Int32[Array, "*N"],
    values: Float32[Array, "*N H C D"],
) -> Float32[Array, "T H D"]:
    """Write the first `count` tokens of each chunk at its `start`."""
    position = jnp.arange(values.shape[-2])
    rows = jnp.where(position < count[..., None], start[..., None] + position, len(out))
    return out.at[rows].set(values.swapaxes(-3, -2), mode="drop")
