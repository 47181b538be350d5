"""The ops for tokens that may be rejected. A state cannot be unwound, so it is written only once that is known."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.lightning.ops import check_arrays, check_indices
from pallas_kernels.lightning.segments import Drafted, Pool, Slopes
from pallas_kernels.lightning.selection import choose, implementation


def lightning_verify(
    q: Drafted,
    k: Drafted,
    v: Drafted,
    slopes: Slopes,
    pool: Pool,
    initial_index: Int32[Array, " B"],
    *,
    kernels: Kernels = "auto",
) -> Float32[Array, "B W H D"]:
    """The outputs of W calls of `lightning_decode`, from one read of each state and with no write."""
    return _verify(q, k, v, slopes, pool, initial_index, _choose(kernels, q, k, v, slopes, pool, initial_index))


def lightning_commit(
    k: Drafted,
    v: Drafted,
    slopes: Slopes,
    pool: Pool,
    initial_index: Int32[Array, " B"],
    final_index: Int32[Array, " B"],
    counts: Int32[Array, " B"],
    *,
    kernels: Kernels = "auto",
) -> Pool:
    """The pool as decoding each row's first `counts` tokens would leave it. The others may hold anything."""
    check_indices(len(k), final_index=final_index, counts=counts)
    choice = _choose(kernels, k, k, v, slopes, pool, initial_index)
    return _commit(k, v, slopes, pool, initial_index, final_index, counts, choice)


def _choose(kernels: Kernels, q: Array, k: Array, v: Array, slopes: Array, pool: Array, initial: Array) -> Choice:
    if q.ndim != 4 or not q.shape == k.shape == v.shape:
        raise ValueError(
            f"q, k and v must share one shape [rows, width, heads, dim], got {q.shape}, {k.shape}, {v.shape}"
        )
    flat = [x.reshape(-1, *x.shape[2:]) for x in (q, k, v)]
    check_arrays(flat[0], flat[1], flat[2], slopes, pool)
    check_indices(len(q), initial_index=initial)
    return choose("verify", kernels, flat[0], len(q))


@functools.partial(jax.jit, static_argnames="choice")
def _verify(q: Array, k: Array, v: Array, slopes: Array, pool: Array, initial: Array, choice: Choice) -> Array:
    return implementation(choice).verify(q, k, v, slopes, pool, initial)


@functools.partial(jax.jit, static_argnames="choice")
def _commit(
    k: Array, v: Array, slopes: Array, pool: Array, initial: Array, final: Array, counts: Array, choice: Choice
) -> Array:
    return implementation(choice).commit(k, v, slopes, pool, initial, final, jnp.clip(counts, 0, k.shape[1]))
