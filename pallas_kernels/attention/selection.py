"""Which implementation of each attention op runs."""

from types import ModuleType
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels import dispatch
from pallas_kernels.attention import xla
from pallas_kernels.attention.pages import PAGE_SIZE, WIDE_FORMATS, KVPages, empty_pages, write_pages
from pallas_kernels.attention.tiles import HEAD_DIM, MAX_GROUP
from pallas_kernels.dispatch import Choice, Kernels

Phase = Literal["prefill", "decode"]


def select_kernels(phase: Phase, kernels: Kernels, q: Array, cache: KVPages) -> Choice:
    settings = phase, q.shape[2], q.shape[1] // cache.keys.shape[1], jnp.dtype(q.dtype), cache.dtype
    return dispatch.select(f"paged {phase}", kernels, _obstacle, _sample, settings)


def implementation(choice: Choice) -> ModuleType:
    """The module that holds `paged_prefill` and `paged_decode`."""
    if choice == "xla":
        return xla
    from pallas_kernels.attention import hopper  # Mosaic GPU is slow to import, and old versions lack what it uses.

    return hopper


def _obstacle(_: Phase, dim: int, group: int, dtype: jnp.dtype, stored: jnp.dtype) -> str | None:
    return heads_obstacle(dim, group, dtype, stored)


def heads_obstacle(dim: int, group: int, dtype: jnp.dtype, stored: jnp.dtype) -> str | None:
    """Why no kernel, dense or sparse, can attend from such queries to such a cache."""
    if dim != HEAD_DIM:
        return f"the kernels need heads {HEAD_DIM} wide, not {dim}"
    if group > MAX_GROUP:
        return f"the kernels take at most {MAX_GROUP} query heads for each KV head, not {group}"
    if jnp.float32 in (dtype, stored):
        return f"the kernels do not multiply float32, and these are {dtype} queries and a {stored} cache"
    if stored == jnp.float8_e4m3fnuz:
        return "Hopper has no float8_e4m3fnuz, which is AMD's format; its own are float8_e4m3fn and float8_e5m2"
    if stored in WIDE_FORMATS and stored != dtype:
        return f"the kernels need a 16-bit cache to have the queries' dtype, {dtype}, not {stored}"
    return None


def _sample(choice: Choice, phase: Phase, dim: int, group: int, dtype: jnp.dtype, stored: jnp.dtype) -> list[Array]:
    """The op on a fixed random input with shuffled pages, a long prefix, a gap, a shared tile and a padding row."""
    rng, ops = np.random.default_rng(0), implementation(choice)
    starts, lengths, context = np.array([[0, 140, 160], [131, 13, 0], [500, 0, 0]], np.int32)
    table = rng.permutation(15).reshape(3, 5).astype(np.int32)
    k, v = jnp.asarray(rng.normal(size=(2, table.size * PAGE_SIZE, 2, dim)), dtype)
    positions = np.arange(len(k))
    cache = jax.jit(write_pages)(empty_pages(table.size, 2, dim, stored), k, v, positions // PAGE_SIZE, positions)
    q = jnp.asarray(rng.normal(size=(160, 2 * group, dim)), dtype)
    if phase == "decode":
        return [jax.jit(ops.paged_decode)(q[:3], cache, table, context + lengths)]
    return [jax.jit(ops.paged_prefill)(q, cache, table, starts, lengths, context)]
