"""Which implementation of each sparse op runs."""

import functools
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels import dispatch
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, empty_pages, number_format, write_pages
from pallas_kernels.attention.selection import heads_obstacle
from pallas_kernels.attention.tiles import HEAD_DIM
from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.sparse import xla
from pallas_kernels.sparse.tiles import BAND, MAX_TOP_BLOCKS


def choose_selection(kernels: Kernels, index_q: Array, index_keys: Array, rule: xla.Rule) -> Choice:
    settings = rule, *index_q.shape[1:], jnp.dtype(index_q.dtype), number_format(index_keys)
    return dispatch.select("block selection", kernels, _selection_obstacle, _selection_sample, settings)


def choose_attention(kernels: Kernels, q: Array, cache: KVPages, block_size: int) -> Choice:
    settings = block_size, q.shape[2], q.shape[1] // cache.keys.shape[1], jnp.dtype(q.dtype), cache.dtype
    return dispatch.select("sparse attention", kernels, _attention_obstacle, _attention_sample, settings)


def implementation(choice: Choice) -> ModuleType:
    """The module that holds `select_blocks` and `sparse_attention`."""
    if choice == "xla":
        return xla
    from pallas_kernels.sparse import hopper  # Only now, since it brings in Mosaic GPU.

    return hopper


def _selection_obstacle(rule: xla.Rule, heads: int, dim: int, dtype: jnp.dtype, stored: jnp.dtype) -> str | None:
    if dim != HEAD_DIM:
        return f"the kernels need index heads {HEAD_DIM} wide, not {dim}"
    if heads > BAND:
        return f"the kernels take at most {BAND} index heads, not {heads}"
    if rule.top_blocks > MAX_TOP_BLOCKS:
        return f"the kernels choose at most {MAX_TOP_BLOCKS} blocks, not {rule.top_blocks}"
    if dtype != stored or dtype == jnp.float32:
        return f"the kernels need index queries and keys both bfloat16 or both float16, not {dtype} and {stored}"
    return _block_obstacle(rule.block_size)


def _attention_obstacle(block_size: int, dim: int, group: int, dtype: jnp.dtype, stored: jnp.dtype) -> str | None:
    return heads_obstacle(dim, group, dtype, stored) or _block_obstacle(block_size)


def _block_obstacle(block_size: int) -> str | None:
    return None if block_size == PAGE_SIZE else f"the kernels need blocks of {PAGE_SIZE} positions, not {block_size}"


def _selection_sample(
    choice: Choice, rule: xla.Rule, heads: int, dim: int, dtype: jnp.dtype, stored: jnp.dtype
) -> list[Array]:
    """A prefill and a decode, well past the budget. Whole numbers make the scores exact, and often tied."""
    rng, width = np.random.default_rng(0), rule.top_blocks + 20
    q = jnp.asarray(rng.integers(-1, 2, (40, heads, dim)), dtype)
    keys = jnp.asarray(rng.integers(-1, 2, (width, 1, PAGE_SIZE, dim)), stored)
    select = jax.jit(functools.partial(implementation(choice).select_blocks, rule=rule))
    return [select(q[:tokens], keys, *tables) for tokens, tables in _sample_steps(rng, width)]


def _attention_sample(
    choice: Choice, block_size: int, dim: int, group: int, dtype: jnp.dtype, stored: jnp.dtype
) -> list[Array]:
    """A prefill and a decode, whose lists have padding and blocks in the future."""
    rng, width = np.random.default_rng(0), 4
    q = jnp.asarray(rng.normal(size=(40, group, dim)), dtype)
    k, v = jnp.asarray(rng.normal(size=(2, width * PAGE_SIZE, 1, dim)), dtype)
    cache = jax.jit(write_pages)(empty_pages(width, 1, dim, stored), k, v, *np.divmod(np.arange(len(k)), PAGE_SIZE))
    blocks = rng.random((len(q), 1, width + 1)).argsort()[..., :3].astype(np.int32) - 1
    attend = jax.jit(functools.partial(implementation(choice).sparse_attention, block_size=block_size))
    return [attend(q[:tokens], cache, blocks[:tokens], *tables) for tokens, tables in _sample_steps(rng, width)]


def _sample_steps(rng: np.random.Generator, width: int) -> list[tuple[int, tuple[np.ndarray, ...]]]:
    """Tokens and tables for a long row that crosses into its last page, a gap, a short row and a padding row."""
    table, context = rng.random((3, width)).argsort(), [(width - 1) * PAGE_SIZE - 20, 130, 0]
    steps = (40, [0, 36, 40], [35, 4, 0]), (3, [0, 1, 2], [1, 1, 0])
    return [(tokens, tuple(np.array(x, np.int32) for x in (table, *spans, context))) for tokens, *spans in steps]
