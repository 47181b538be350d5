"""The public lightning ops: their contract, the checks of their arguments, and the choice of implementation."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.lightning.gradient import prefill_vjp
from pallas_kernels.lightning.segments import Sequences, within
from pallas_kernels.lightning.selection import choose, implementation
from pallas_kernels.lightning.xla import activate


def lightning_prefill(
    q: Float[Array, "T H D"],
    k: Float[Array, "T H D"],
    v: Float[Array, "T H D"],
    slopes: Float32[Array, " H"],
    pool: Float32[Array, "R H D D"],
    starts: Int32[Array, " S"],
    lengths: Int32[Array, " S"],
    initial_index: Int32[Array, " S"],
    final_index: Int32[Array, " S"],
    *,
    kernels: Kernels = "auto",
) -> tuple[Float32[Array, "T H D"], Float32[Array, "R H D D"]]:
    """Run packed sequences through `state = exp(-slope) * state + outer(k, v); out = q @ state`.

    Sequence s is tokens `starts[s] : starts[s] + lengths[s]`. Sequences do not overlap; they may leave gaps, whose
    output is zero, and may be empty. Nothing in a gap, an unread pool row or another sequence reaches a sequence's
    results, not even NaN.

    Sequence s starts from `pool[initial_index[s]]`, or from zeros if that index is negative, and its last state goes
    to `pool[final_index[s]]`, or nowhere if that index is negative. Every other row stays as it was, bit for bit, and
    a donated pool is updated in place. Any number of sequences may read one row. A row that one sequence writes must
    not be read or written by another in the same call: sequences run in no fixed order, so that reader, or that row,
    would get some mix of the two states.

    Tables are traced, so their values cannot be refused: tokens past T are left out, and an index past the pool's end
    counts as negative.

    Reverse-differentiable in q, k, v and pool. The slopes, which must not be negative, are constants.
    """
    check_arrays(q, k, v, slopes, pool)
    check_indices(starts.size, starts=starts, lengths=lengths, initial_index=initial_index, final_index=final_index)
    choice = choose("prefill", kernels, q, len(starts))
    return _prefill(q, k, v, slopes, pool, Sequences(starts, lengths, initial_index, final_index), choice)


def lightning_decode(
    q: Float[Array, "B H D"],
    k: Float[Array, "B H D"],
    v: Float[Array, "B H D"],
    slopes: Float32[Array, " H"],
    pool: Float32[Array, "R H D D"],
    initial_index: Int32[Array, " B"],
    final_index: Int32[Array, " B"],
    *,
    kernels: Kernels = "auto",
) -> tuple[Float32[Array, "B H D"], Float32[Array, "R H D D"]]:
    """Advance B sequences by one token each, under the rules that `lightning_prefill` gives for the pool.

    A padding row has both indices negative, so it touches no state.
    """
    check_arrays(q, k, v, slopes, pool)
    check_indices(len(q), initial_index=initial_index, final_index=final_index)
    return _decode(q, k, v, slopes, pool, initial_index, final_index, choose("decode", kernels, q, len(q)))


def activate_and_decode(
    projected: Float32[Array, "B features"],
    slopes: Float32[Array, " all_heads"],
    first_head: Int32[Array, ""],
    pool: Float32[Array, "R H D D"],
    initial_index: Int32[Array, " B"],
    final_index: Int32[Array, " B"],
    dtype: DTypeLike,
    *,
    kernels: Kernels = "auto",
) -> tuple[Float32[Array, "B H D"], Float32[Array, "R H D D"], Float32[Array, "B terms"]]:
    """`lightning_decode` of `activate(projected)`, for the H heads from `first_head` on, as one launch.

    The third result has a few terms for each row, which sum to the squares of its outputs, for the norm that follows.
    """
    q, k, v = jax.eval_shape(lambda x: activate(x, pool.shape[1], pool.shape[2], dtype), projected)
    check_arrays(q, k, v, slopes[: pool.shape[1]], pool)
    check_indices(len(q), initial_index=initial_index, final_index=final_index)
    first = jnp.clip(jnp.asarray(first_head, jnp.int32), 0, len(slopes) - pool.shape[1]).reshape(1)
    arrays = projected, slopes, first, pool, initial_index, final_index
    return _activate_and_decode(arrays, q.dtype, choose("decode", kernels, q, len(q)))


@functools.partial(jax.jit, static_argnames="choice")
def _decode(
    q: Array, k: Array, v: Array, slopes: Array, pool: Array, initial_index: Array, final_index: Array, choice: Choice
) -> tuple[Array, Array]:
    return implementation(choice).decode(q, k, v, slopes, pool, initial_index, final_index)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _activate_and_decode(arrays: tuple[Array, ...], dtype: jnp.dtype, choice: Choice) -> tuple[Array, Array, Array]:
    return implementation(choice).activate_and_decode(*arrays, dtype)


@functools.partial(jax.jit, static_argnames="choice")
def _prefill(
    q: Array, k: Array, v: Array, slopes: Array, pool: Array, sequences: Sequences, choice: Choice
) -> tuple[Array, Array]:
    # The prefill kernels check no bounds, so a wrong table must not be able to send them outside the arrays.
    starts = jnp.clip(sequences.starts, 0, len(q))
    lengths = jnp.clip(sequences.lengths, 0, len(q) - starts)
    sequences = Sequences(starts, lengths, within(pool, sequences.initial_index), within(pool, sequences.final_index))
    return _differentiable_prefill(choice, q, k, v, slopes, pool, sequences)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable_prefill(
    choice: Choice, q: Array, k: Array, v: Array, slopes: Array, pool: Array, sequences: Sequences
) -> tuple[Array, Array]:
    return implementation(choice).prefill(q, k, v, slopes, pool, sequences)


def _forward(choice: Choice, *inputs: Array) -> tuple[tuple[Array, Array], tuple]:
    return _differentiable_prefill(choice, *inputs), inputs


def _backward(choice: Choice, inputs: tuple, gradients: tuple[Array, Array]) -> tuple[Array | None, ...]:
    q, k, v, slopes, pool, sequences = inputs
    dq, dk, dv, d_pool = prefill_vjp(q, k, v, slopes, pool, sequences, *gradients)
    return dq, dk, dv, None, d_pool, None


_differentiable_prefill.defvjp(_forward, _backward)


def check_arrays(q: Array, k: Array, v: Array, slopes: Array, pool: Array) -> None:
    if q.ndim != 3 or not q.size or not q.shape == k.shape == v.shape:
        raise ValueError(
            f"q, k and v must share one non-empty shape [tokens, heads, head_dim], got {q.shape}, {k.shape}, {v.shape}"
        )
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share one dtype, got {q.dtype}, {k.dtype}, {v.dtype}")
    _, heads, dim = q.shape
    if slopes.shape != (heads,):
        raise ValueError(f"slopes must have shape ({heads},), one for each head, got {slopes.shape}")
    if pool.shape[1:] != (heads, dim, dim) or not len(pool):
        raise ValueError(f"pool must have shape (rows, {heads}, {dim}, {dim}) with at least one row, got {pool.shape}")
    for name, array in {"slopes": slopes, "pool": pool}.items():
        if array.dtype != jnp.float32:
            raise ValueError(f"{name} must be float32, since 16 bits lose the slow decays; got {array.dtype}")


def check_indices(sequences: int, **columns: Array) -> None:
    if not sequences:
        raise ValueError("there must be at least one sequence, though it may be empty")
    for name, column in columns.items():
        if column.shape != (sequences,):
            raise ValueError(f"{name} must have shape ({sequences},), one for each sequence, got {column.shape}")
        if column.dtype != jnp.int32:
            raise ValueError(f"{name} must be int32, got {column.dtype}")
