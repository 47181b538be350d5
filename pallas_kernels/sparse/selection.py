"""Which implementation of each sparse op runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels import dispatch
from pallas_kernels.attention.packing import locate_tokens
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, number_format
from pallas_kernels.attention.selection import head_shapes, heads_obstacle, random_cache, random_tables
from pallas_kernels.attention.tiles import HEAD_DIM
from pallas_kernels.checking import Check
from pallas_kernels.common.random_steps import MOST_PAGES, normal, step_size, whole_numbers
from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.sparse import xla
from pallas_kernels.sparse.tiles import BAND, MAX_TOP_BLOCKS

implementation = functools.partial(dispatch.implementation, __package__)


def choose_selection(kernels: Kernels, index_q: Array, index_keys: Array, page_table: Array, rule: xla.Rule) -> Choice:
    (tokens, heads, dim), dtype = index_q.shape, jnp.dtype(index_q.dtype)
    check = Check("block selection", _selection_sample, (rule, heads, dtype.name), step_size(tokens, *page_table.shape))
    return dispatch.select(check, kernels, _selection_obstacle(rule, heads, dim, dtype, number_format(index_keys)))


def choose_attention(
    kernels: Kernels, q: Array, cache: KVPages, blocks: Array, page_table: Array, block_size: int
) -> Choice:
    shapes = *head_shapes(q, cache), blocks.shape[2]
    check = Check("sparse attention", _attention_sample, shapes, step_size(len(q), *page_table.shape))
    return dispatch.select(check, kernels, heads_obstacle(q, cache) or _block_obstacle(block_size))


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


def _block_obstacle(block_size: int) -> str | None:
    return None if block_size == PAGE_SIZE else f"the kernels need blocks of {PAGE_SIZE} positions, not {block_size}"


def _selection_sample(
    choice: Choice, rule: list[int], heads: int, dtype: str, tokens: int, rows: int, width: int
) -> list[Array]:
    q = whole_numbers(0, (tokens, heads, HEAD_DIM), dtype)
    keys = whole_numbers(1, (min(rows * width, MOST_PAGES), 1, PAGE_SIZE, HEAD_DIM), dtype)
    select = jax.jit(functools.partial(implementation(choice).select_blocks, rule=xla.Rule(*rule)))
    return [select(q, keys, random_tables(tokens, rows, width))]


def _attention_sample(
    choice: Choice, heads: int, kv_heads: int, dtype: str, stored: str, chosen: int, tokens: int, rows: int, width: int
) -> list[Array]:
    """Each token chooses its own block and random earlier ones. Where those are too few, its list is padded."""
    packing = random_tables(tokens, rows, width)
    q, cache = normal(0, (tokens, heads, HEAD_DIM), dtype), random_cache(rows * width, kv_heads, dtype, stored)
    own = np.asarray(locate_tokens(tokens, *packing.spans)[1])[:, None, None] // PAGE_SIZE
    block = np.arange(max(width, chosen))
    noise = np.random.default_rng(0).random((tokens, kv_heads, len(block)), np.float32)
    blocks = np.sort((noise + (block > own) - (block == own)).argsort()[..., :chosen]).astype(np.int32)
    attend = jax.jit(functools.partial(implementation(choice).sparse_attention, block_size=PAGE_SIZE))
    return [attend(q, cache, np.where(blocks <= own, blocks, -1), packing)]
