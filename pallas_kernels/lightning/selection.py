"""Which implementation of the lightning op runs."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels import dispatch
from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.lightning import xla
from pallas_kernels.lightning.segments import Sequences
from pallas_kernels.lightning.tiles import TILES


def select_kernels(kernels: Kernels, *, head_dim: int, dtype: DTypeLike, device: jax.Device | None = None) -> Choice:
    """Resolve `kernels` for both lightning ops, given the width of a head and the dtype of q, k and v.

    "auto" gives "pallas" on a Hopper GPU if the kernels take these arrays and agree with XLA on a small random input.
    "pallas" raises ValueError if they cannot run. `device` defaults to the one that the caller is being traced for.
    """
    dtype = jnp.dtype(dtype)
    if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise ValueError(f"lightning attention takes float32, bfloat16 or float16, got {dtype}")
    return dispatch.select("lightning attention", kernels, _obstacle, _sample, (head_dim, dtype), device)


def implementation(choice: Choice) -> ModuleType:
    """The module that holds `prefill` and `decode`."""
    if choice == "xla":
        return xla
    from pallas_kernels.lightning import hopper  # Mosaic GPU is slow to import, and old versions lack what it uses.

    return hopper


def _obstacle(head_dim: int, dtype: jnp.dtype) -> str | None:
    if head_dim != TILES.head_dim:
        return f"the kernels need heads {TILES.head_dim} wide, not {head_dim}"
    if dtype == jnp.float32:
        return "the prefill kernel multiplies bfloat16 or float16, not float32"
    return None


def _sample(choice: Choice, head_dim: int, dtype: jnp.dtype) -> tuple[jax.Array, ...]:
    """Both ops on a fixed random input with a sequence of several segments, a gap, a fork and a padding row."""
    ops = implementation(choice)
    rng = np.random.default_rng(0)
    q, k, v = jnp.asarray(rng.normal(size=(3, 400, 2, head_dim)), dtype)
    pool = jnp.asarray(rng.normal(size=(4, 2, head_dim, head_dim)), jnp.float32)
    slopes = jnp.array([0.3, 0.002], jnp.float32)
    table = [[0, 301, 380, 400], [299, 70, 13, 0], [0, 1, -1, -1], [0, 2, 3, -1]]
    sequences = Sequences(*jnp.array(table, jnp.int32))
    return (
        *jax.jit(ops.prefill)(q, k, v, slopes, pool, sequences),
        *jax.jit(ops.decode)(q[:4], k[:4], v[:4], slopes, pool, sequences.initial_index, sequences.final_index),
    )
