"""Lightning attention in plain XLA: the reference, and the path for CPUs and for GPUs other than Hopper.

T is tokens, C tokens in a chunk, H heads, D their width, R pool rows and N segments.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from pallas_kernels.dispatch import with_cpu_form
from pallas_kernels.lightning import segments
from pallas_kernels.lightning.segments import (
    Drafted,
    Pool,
    Rows,
    Segments,
    Sequences,
    Slopes,
    Tokens,
    read_states,
    write_states,
)
from pallas_kernels.lightning.tiles import TILES

# A GPU would otherwise round float32 operands to TF32.
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def decode(
    q: Tokens, k: Tokens, v: Tokens, slopes: Slopes, pool: Pool, initial_index: Rows, final_index: Rows
) -> tuple[Float32[Array, "T H D"], Pool]:
    """One step of the recurrence for each row. An index outside the pool means no row."""
    initial_index, final_index = segments.within(pool, initial_index), segments.within(pool, final_index)
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    # Near 1, exp(-slope) rounds the same way at every step and the error compounds. expm1 keeps those digits.
    shrink = jnp.expm1(-slopes)[:, None, None]
    return _decode(q, k, v, shrink, pool, initial_index, final_index)


def activate(projected: Float32[Array, "T features"], heads: int, dim: int, dtype: DTypeLike) -> tuple[Tokens, ...]:
    """q, k and v after SiLU, from features that begin with the q, k and v of each head in turn."""
    qkv = jax.nn.silu(projected[:, : 3 * heads * dim]).astype(dtype)
    return jnp.unstack(qkv.reshape(len(projected), heads, 3, dim), axis=2)


def activate_and_decode(
    projected: Array,
    slopes: Array,
    first_head: Array,
    pool: Pool,
    initial: Rows,
    final: Rows,
    dtype: DTypeLike,
    decode: Callable[..., tuple[Array, Pool]] = decode,
) -> tuple[Float32[Array, "T H D"], Pool, Float32[Array, "T terms"]]:
    q, k, v = activate(projected, pool.shape[1], pool.shape[2], dtype)
    out, pool = decode(q, k, v, lax.dynamic_slice_in_dim(slopes, first_head[0], pool.shape[1]), pool, initial, final)
    return out, pool, jnp.square(out).sum(-1)


def _advance(state: Float32[Array, "*B H D D"], k: Array, v: Array, shrink: Array) -> Float32[Array, "*B H D D"]:
    return state + shrink * state + k[..., :, None] * v[..., None, :]


def _row_by_row(q: Array, k: Array, v: Array, shrink: Array, pool: Array, *indices: Array) -> tuple[Array, Array]:
    """A CPU does better with one row at a time, which stays in its cache."""

    def one_row(pool: Pool, row: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, initial, final = row
        advance = functools.partial(_advance, k=k, v=v, shrink=shrink)
        # Given a select in place of this branch, XLA fuses the read into both results and so must copy the pool.
        state = lax.cond(initial >= 0, lambda: advance(pool[initial]), lambda: advance(jnp.zeros_like(pool[0])))
        return write_states(pool, final, state), _einsum("hd,hde->he", q, state)

    pool, out = lax.scan(one_row, pool, (q, k, v, *indices))
    return out, pool


@with_cpu_form(_row_by_row)
def _decode(q: Array, k: Array, v: Array, shrink: Array, pool: Array, *indices: Array) -> tuple[Array, Array]:
    initial_index, final_index = indices
    states = _advance(read_states(pool, initial_index), k, v, shrink)
    return _einsum("bhd,bhde->bhe", q, states), write_states(pool, final_index, states)


def verify(q: Drafted, k: Drafted, v: Drafted, slopes: Slopes, pool: Pool, initial: Rows) -> Float32[Array, "B W H D"]:
    def one_row(row: tuple[Array, ...]) -> Array:
        queries, keys, values = (x.astype(jnp.float32).swapaxes(0, 1) for x in row[:3])
        return _outputs(queries, keys, values, slopes, read_states(pool, row[3][None])[0], lag=1).swapaxes(0, 1)

    return _map_rows(one_row, (q, k, v, segments.within(pool, initial)))


@with_cpu_form(lax.map)
def _map_rows(function: Callable[[tuple[Array, ...]], Array], rows: tuple[Array, ...]) -> Array:
    return jax.vmap(function)(rows)


def commit(k: Drafted, v: Drafted, slopes: Slopes, pool: Pool, initial: Rows, final: Rows, counts: Rows) -> Pool:
    kept = (jnp.arange(k.shape[1]) < counts[:, None])[..., None, None]
    k, v = (jnp.where(kept, x.astype(jnp.float32), 0).swapaxes(1, 2) for x in (k, v))
    return _commit(slopes, pool, segments.within(pool, initial), segments.within(pool, final), k, v, counts)


def _after(slopes: Slopes, state: Array, k: Array, v: Array, count: Int32[Array, ""]) -> Float32[Array, "H D D"]:
    return state + jnp.expm1(-slopes * count)[:, None, None] * state + _own_state(k, v, slopes, count, lag=1)


def _commit_row_by_row(slopes: Slopes, pool: Pool, *rows: Array) -> Pool:
    def one_row(pool: Pool, row: tuple[Array, ...]) -> tuple[Pool, None]:
        initial, final, *new = row
        state = lax.cond(initial >= 0, lambda: pool[initial], lambda: jnp.zeros_like(pool[0]))
        return write_states(pool, final, _after(slopes, state, *new)), None

    return lax.scan(one_row, pool, rows)[0]


@with_cpu_form(_commit_row_by_row)
def _commit(slopes: Slopes, pool: Pool, *rows: Array) -> Pool:
    initial, final, *new = rows
    return write_states(pool, final, jax.vmap(functools.partial(_after, slopes))(read_states(pool, initial), *new))


def prefill(
    q: Tokens, k: Tokens, v: Tokens, slopes: Slopes, pool: Pool, sequences: Sequences, *, decay_first: bool = True
) -> tuple[Float32[Array, "T H D"], Pool]:
    """The recurrence over packed sequences: full segments side by side, then each tail that has work to do.

    With `decay_first` false the state decays after each token's output instead of before, as its gradient does.
    """
    lag = int(decay_first)
    chunk, length = min(TILES.xla_chunk, len(q)), TILES.xla_segment(len(q))
    full, tails = segments.split(sequences, len(q), length)

    def run_chunk(
        start: Int32[Array, ""], count: Int32[Array, ""], state: Float32[Array, "H D D"]
    ) -> tuple[Float32[Array, "H C D"], Float32[Array, "H D D"]]:
        queries, keys, values = (_load(x, start, count, chunk) for x in (q, k, v))
        out = _outputs(queries, keys, values, slopes, state, lag)
        return out, _decay(slopes, count[None, None]) * state + _own_state(keys, values, slopes, count, lag)

    def run_segments(batch: Segments, states: Float32[Array, "N H D D"], out: Array) -> tuple[Array, Array]:
        def step(index: Int32[Array, ""], carry: tuple[Array, Array]) -> tuple[Array, Array]:
            states, out = carry
            starts, counts = batch.starts + index * chunk, jnp.clip(batch.lengths - index * chunk, 0, chunk)
            values, states = jax.vmap(run_chunk)(starts, counts, states)
            return states, _store(out, starts, counts, values)

        return lax.fori_loop(0, (batch.lengths.max() + chunk - 1) // chunk, step, (states, out))

    def own_state(start: Int32[Array, ""]) -> Float32[Array, "H D D"]:
        return _own_state(_load(k, start, length, length), _load(v, start, length, length), slopes, length, lag)

    def run_full_segments(_: Array, out: Array) -> tuple[Float32[Array, "2*N H D D"], Float32[Array, "T H D"]]:
        carries = segments.join(full, jax.vmap(own_state)(full.starts), slopes, pool)
        return carries, run_segments(full, carries[full.carry_index], out)[1]

    out = jnp.zeros_like(q, jnp.float32)
    carries = jnp.zeros_like(pool, shape=(2 * len(full.starts), *pool.shape[1:]))
    if len(carries):
        carries, out = lax.cond(full.lengths[0] > 0, run_full_segments, lambda *unused: unused, carries, out)

    busy = (tails.lengths > 0) | (tails.final_index >= 0)
    queue = jnp.argsort(~busy)

    def run_tail(position: Int32[Array, ""], carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, pool = carry
        tail = Segments(*(column[queue[position], None] for column in tails))
        state = read_states(pool, tail.initial_index)
        if len(carries):
            state = jnp.where(tail.carry_index[0] >= 0, carries[tail.carry_index], state)
        state, out = run_segments(tail, state, out)
        return out, write_states(pool, tail.final_index, state)

    return lax.fori_loop(0, busy.sum(), run_tail, (out, pool))


def _decay(slopes: Slopes, steps: Int32[Array, "I J"]) -> Float32[Array, "H I J"]:
    """exp(-slope * steps), and zero for negative steps. No exponent is positive, so nothing overflows."""
    return jnp.where(steps >= 0, jnp.exp(-slopes[:, None, None] * jnp.maximum(steps, 0).astype(jnp.float32)), 0.0)


def _outputs(
    q: Float32[Array, "H C D"],
    k: Float32[Array, "H C D"],
    v: Float32[Array, "H C D"],
    slopes: Slopes,
    state: Float32[Array, "H D D"],
    lag: int,
) -> Float32[Array, "H C D"]:
    """A chunk's outputs: what its own tokens contribute, plus what the state entering it does."""
    position = jnp.arange(q.shape[1])[:, None]
    scores = _einsum("hid,hjd->hij", q, k) * _decay(slopes, position - position.T)
    return _einsum("hij,hje->hie", scores, v) + _einsum("hid,hde->hie", q, state) * _decay(slopes, position + lag)


def _own_state(
    k: Float32[Array, "H C D"], v: Float32[Array, "H C D"], slopes: Slopes, count: Int32[Array, ""] | int, lag: int
) -> Float32[Array, "H D D"]:
    """The state that the first `count` tokens build out of zeros."""
    return _einsum("hjd,hje->hde", k * _decay(slopes, count - lag - jnp.arange(k.shape[1])[:, None]), v)


def _load(x: Tokens, start: Int32[Array, ""], count: Int32[Array, ""] | int, size: int) -> Float32[Array, "H C D"]:
    """`count` tokens from `start`, followed by zeros up to `size`."""
    position = jnp.arange(size)
    rows = jnp.where((position < count)[:, None, None], x.at[start + position].get(mode="clip"), 0)
    return rows.astype(jnp.float32).swapaxes(0, 1)


def _store(
    out: Float32[Array, "T H D"],
    starts: Int32[Array, " N"],
    counts: Int32[Array, " N"],
    values: Float32[Array, "N H C D"],
) -> Float32[Array, "T H D"]:
    """Write the first `counts[n]` tokens of chunk n at `starts[n]`."""
    position = jnp.arange(values.shape[2])
    rows = jnp.where(position < counts[:, None], starts[:, None] + position, len(out))
    return out.at[rows].set(values.swapaxes(1, 2), mode="drop")
