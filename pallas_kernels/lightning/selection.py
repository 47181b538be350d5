"""Which implementation of the lightning op runs."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels import dispatch
from pallas_kernels.checking import Check
from pallas_kernels.common.random_steps import normal, random_spans, step_size
from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.lightning.segments import Sequences
from pallas_kernels.lightning.tiles import TILES

Phase = Literal["prefill", "decode", "verify"]
implementation = functools.partial(dispatch.implementation, __package__)


def select_kernels(kernels: Kernels, *, head_dim: int, dtype: DTypeLike, device: jax.Device | None = None) -> Choice:
    """Resolve `kernels` for both lightning ops, given the width of a head and the dtype of q, k and v.

    "auto" gives "pallas" on a Hopper GPU if the kernels take these arrays and agree with XLA on a small random input.
    "pallas" raises ValueError if they cannot run. `device` defaults to the one that the caller is being traced for.
    """
    q = jax.ShapeDtypeStruct((400, 2, head_dim), dtype)
    if choose("prefill", kernels, q, 4, device) != "pallas":
        return "xla"
    return choose("decode", kernels, q.update(shape=(4, 2, head_dim)), 4, device)


def choose(
    phase: Phase, kernels: Kernels, q: jax.Array | jax.ShapeDtypeStruct, rows: int, device: jax.Device | None = None
) -> Choice:
    (tokens, heads, head_dim), dtype = q.shape, jnp.dtype(q.dtype)
    if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise ValueError(f"lightning attention takes float32, bfloat16 or float16, got {dtype}")
    check = Check("lightning attention", _sample, (phase, heads, dtype.name), step_size(tokens, rows)[:2])
    return dispatch.select(check, kernels, _obstacle(head_dim, dtype), device)


def _obstacle(head_dim: int, dtype: jnp.dtype) -> str | None:
    if head_dim != TILES.head_dim:
        return f"the kernels need heads {TILES.head_dim} wide, not {head_dim}"
    if dtype == jnp.float32:
        return "the prefill kernel multiplies bfloat16 or float16, not float32"
    return None


def _sample(choice: Choice, phase: Phase, heads: int, dtype: str, tokens: int, rows: int) -> tuple[jax.Array, ...]:
    """The first sequence forks into a spare row of the pool, and every third starts from zeros."""
    ops, dim, (starts, lengths) = implementation(choice), TILES.head_dim, random_spans(tokens, rows)
    (q, k, v), pool = normal(0, (3, tokens, heads, dim), dtype), normal(1, (rows + 1, heads, dim, dim), "float32")
    slopes, row = np.geomspace(0.002, 0.6, heads, dtype=np.float32), np.arange(rows, dtype=np.int32)
    initial = np.where((lengths > 0) & (row % 3 != 2), row, -1)
    final = np.where(lengths > 0, np.where(row == 0, rows, row), -1)
    if phase == "verify":
        q, k, v = (x[: tokens // rows * rows].reshape(rows, -1, heads, dim) for x in (q, k, v))
        committed = jax.jit(ops.commit)(k, v, slopes, pool, initial, final, q.shape[1] - row % q.shape[1])
        return jax.jit(ops.verify)(q, k, v, slopes, pool, initial), committed
    if phase == "decode":
        projected, later = normal(2, (tokens, 4 * heads * dim), "float32"), (np.tile(slopes, 2), np.ones(1, np.int32))
        *fused, squares = jax.jit(ops.activate_and_decode, static_argnums=6)(
            projected, *later, pool, initial, final, dtype
        )
        return *jax.jit(ops.decode)(q, k, v, slopes, pool, initial, final), *fused, squares.sum(1)
    return jax.jit(ops.prefill)(q, k, v, slopes, pool, Sequences(*map(jnp.asarray, (starts, lengths, initial, final))))
