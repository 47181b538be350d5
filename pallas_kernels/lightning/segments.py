"""How packed sequences are cut into segments, and the scan that joins the segments' states.

Each sequence is cut from its own start into full segments, then a tail (t) of at most one segment's length:

    tokens     a a a a a a a a a a . . b b b . c c c c c
    segments   [full ] [full ] [t]     [ t ]   [full ] t

So T tokens hold at most (T - 1) // length full segments however many sequences there are, and only those need a
state in memory. A tail reads and writes the pool itself.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

Tokens = Float[Array, "T H D"]
Drafted = Float[Array, "B W H D"]
"""W tokens for each of B rows."""
Slopes = Float32[Array, " H"]
Pool = Float32[Array, "R H D D"]
Rows = Int32[Array, " T"]
"""In decoding, a row of the pool for each token."""


class Sequences(NamedTuple):
    """Where each sequence's tokens lie, and the pool rows it reads and writes (negative for none)."""

    starts: Int32[Array, " S"]
    lengths: Int32[Array, " S"]
    initial_index: Int32[Array, " S"]
    final_index: Int32[Array, " S"]


class Segments(NamedTuple):
    """Runs of tokens that can be computed independently once the state entering each is known.

    That state is row `carry_index` of what `join` returns or, where that is negative, row `initial_index` of the
    pool. A slot that is not needed has length 0.
    """

    starts: Int32[Array, " N"]
    lengths: Int32[Array, " N"]
    carry_index: Int32[Array, " N"]
    initial_index: Int32[Array, " N"]
    final_index: Int32[Array, " N"]


def split(sequences: Sequences, tokens: int, length: int) -> tuple[Segments, Segments]:
    """The slots for full segments of `length` tokens, in order, and one tail for each sequence."""
    slots = (tokens - 1) // length
    counts = jnp.maximum(sequences.lengths - 1, 0) // length
    ends = jnp.minimum(jnp.cumsum(counts), slots)  # Only overlapping sequences could need more.
    tails = Segments(
        starts=sequences.starts + counts * length,
        lengths=sequences.lengths - counts * length,
        carry_index=jnp.where(counts > 0, slots + ends - 1, -1),
        initial_index=sequences.initial_index,
        final_index=sequences.final_index,
    )
    slot = jnp.arange(slots, dtype=jnp.int32)
    used = slot < ends[-1]
    owner = jnp.searchsorted(ends[:-1], slot, side="right", method="compare_all")
    rank = slot - (ends - counts)[owner]
    full = Segments(
        starts=jnp.where(used, sequences.starts[owner] + rank * length, 0),
        lengths=jnp.where(used, length, 0).astype(jnp.int32),
        carry_index=jnp.where(used & (rank > 0), slots + slot - 1, slot),
        initial_index=jnp.where(used & (rank == 0), sequences.initial_index[owner], -1),
        final_index=jnp.full_like(slot, -1),
    )
    return full, tails


def within(pool: Pool, index: Int32[Array, " N"]) -> Int32[Array, " N"]:
    """The indices, with -1 for those past the end of the pool."""
    return jnp.where(index < len(pool), index, -1)


def read_states(pool: Pool, index: Int32[Array, " N"]) -> Float32[Array, "N H D D"]:
    """Rows of the pool, or zeros where the index is negative."""
    return jnp.where((index >= 0)[:, None, None, None], pool[jnp.maximum(index, 0)], 0.0)


def write_states(pool: Pool, index: Int32[Array, "*N"], states: Float32[Array, "*N H D D"]) -> Pool:
    """The pool with rows replaced, except where the index is negative."""
    return pool.at[index].set(states, mode="drop", wrap_negative_indices=False)


class _Span(NamedTuple):
    """What consecutive segments do to a state: decay it and add their own, or replace it if a sequence opens."""

    opens: Bool[Array, "N 1 1 1"]
    decay: Float32[Array, "N H 1 1"]
    state: Float32[Array, "N H D D"]


def _chain(left: _Span, right: _Span) -> _Span:
    # A select, since a decay of zero would let one sequence's NaN into the next.
    state = jnp.where(right.opens, right.state, right.decay * left.state + right.state)
    return _Span(left.opens | right.opens, left.decay * right.decay, state)


@jax.named_scope("join_segments")
def join(full: Segments, own: Float32[Array, "N H D D"], slopes: Slopes, pool: Pool) -> Float32[Array, "2*N H D D"]:
    """From the state that each full segment builds out of zeros, the states that `carry_index` refers to.

    Row n is the initial state of a sequence that opens with segment n, and row N + n the state that leaves segment n.
    Initial states are copied because a sequence's tail may overwrite the pool row while its first segment runs.
    """
    opens = (full.carry_index < len(own))[:, None, None, None]
    decay = jnp.exp(-slopes * full.lengths[:, None].astype(jnp.float32))[..., None, None]
    initial = read_states(pool, full.initial_index)
    leaving = lax.associative_scan(_chain, _Span(opens, decay, decay * initial + own)).state
    return jnp.concatenate([initial, leaving])
