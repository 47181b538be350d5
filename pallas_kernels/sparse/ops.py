"""The public functions. Both serve prefill and decode alike, and both expect the new tokens to be in the cache already.

Row r of the tables owns `lengths[r]` tokens from `starts[r]` on, after `context[r]` earlier ones of its sequence.
Tables are traced, so their values cannot be refused: tokens past the end of the queries or of the table are left out.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.packing import Packing, PerRow
from pallas_kernels.attention.pages import PAGE_SIZE, WIDE_FORMATS, KVPages, check_pages
from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.sparse import xla
from pallas_kernels.sparse.selection import choose_attention, choose_selection, implementation


def select_blocks(
    index_q: Float[Array, "tokens kv_heads index_dim"],
    cache: KVPages,
    page_table: Int[Array, "rows pages"],
    starts: PerRow,
    lengths: PerRow,
    context: PerRow,
    *,
    block_size: int = 128,
    top_blocks: int = 16,
    init_blocks: int = 0,
    local_blocks: int = 1,
    kernels: Kernels = "auto",
) -> Int[Array, "tokens kv_heads top_blocks"]:
    """The blocks of its own sequence that each token's KV groups choose, in rising order and padded with -1.

    A block's score is the best product of the index query with an index key in it that is not in the future. The first
    `init_blocks` and the last `local_blocks` are always among those chosen, and ties go to the earlier block.
    """
    packing = Packing(page_table, starts, lengths, context)
    _check("index_q", index_q, cache, packing, block_size)
    if cache.index_keys is None:
        raise ValueError("the cache has no index keys; make it with empty_pages(..., index_dim=...)")
    if index_q.ndim != 3 or index_q.shape[2] != cache.index_keys.shape[3]:
        raise ValueError(f"index_q must be [tokens, kv_heads, {cache.index_keys.shape[3]}], got {index_q.shape}")
    if init_blocks < 0 or local_blocks < 1 or init_blocks + local_blocks > top_blocks:
        raise ValueError(
            f"top_blocks ({top_blocks}) must cover init_blocks ({init_blocks}) and local_blocks ({local_blocks}), "
            "which must be at least 0 and 1"
        )
    rule = xla.Rule(block_size, top_blocks, init_blocks, local_blocks)
    choice = choose_selection(kernels, index_q, cache.index_keys, page_table, rule)
    return _select(index_q, cache.index_keys, packing, rule, choice)


def sparse_attention(
    q: Float[Array, "tokens heads dim"],
    cache: KVPages,
    blocks: Int[Array, "tokens kv_heads chosen"],
    page_table: Int[Array, "rows pages"],
    starts: PerRow,
    lengths: PerRow,
    context: PerRow,
    *,
    block_size: int = 128,
    kernels: Kernels = "auto",
    narrow: bool = False,
    uniform: bool = False,
) -> Float[Array, "tokens heads dim"]:
    """Attend causally from each token to its KV group's `blocks`, which must be distinct. Negative entries are skipped.

    Tokens in gaps, and tokens with nothing to see, get zeros. `narrow` is as in `paged_decode`. `uniform` promises that
    the rows start at equal strides which fill `q`, as in verifying. Then XLA too reads a block once for all of a row.
    """
    packing = Packing(page_table, starts, lengths, context)
    _check("q", q, cache, packing, block_size)
    _, kv_heads, _, dim = cache.keys.shape
    if q.ndim != 3 or q.shape[1] % kv_heads or q.shape[2] != dim:
        raise ValueError(f"q must be [tokens, a multiple of {kv_heads} heads, {dim}], got {q.shape}")
    shaped = blocks.ndim == 3 and blocks.size and blocks.shape[:2] == (len(q), kv_heads)
    if not shaped or not jnp.issubdtype(blocks.dtype, jnp.integer):
        raise ValueError(f"blocks must be integers [{len(q)}, {kv_heads}, chosen], got {blocks.dtype} {blocks.shape}")
    choice = choose_attention(kernels, q, cache, blocks, page_table, block_size)
    return _attend(q, cache._replace(index_keys=None), blocks, packing, block_size, choice, narrow, uniform)


@functools.partial(jax.jit, static_argnames=("rule", "choice"))
def _select(index_q: Array, index_keys: Array, packing: Packing, rule: xla.Rule, choice: Choice) -> Array:
    return implementation(choice).select_blocks(index_q, index_keys, packing.within_bounds(len(index_q)), rule)


@functools.partial(jax.jit, static_argnames=("block_size", "choice", "narrow", "uniform"))
def _attend(
    q: Array,
    cache: KVPages,
    blocks: Array,
    packing: Packing,
    block_size: int,
    choice: Choice,
    narrow: bool,
    uniform: bool,
) -> Array:
    attend = xla.sparse_verify if uniform and choice == "xla" else implementation(choice).sparse_attention
    dtype = q.dtype if narrow else jnp.float32
    return attend(q, cache, blocks.astype(jnp.int32), packing.within_bounds(len(q)), block_size, dtype)


def _check(name: str, q: Array, cache: KVPages, packing: Packing, block_size: int) -> None:
    page_table, *tables = packing
    check_pages(cache)
    if not q.size or q.dtype not in WIDE_FORMATS:
        raise ValueError(f"{name} must be non-empty and float32, bfloat16 or float16, got {q.dtype} {q.shape}")
    if block_size < 1 or PAGE_SIZE % block_size:
        raise ValueError(f"block_size must divide the page size of {PAGE_SIZE}, got {block_size}")
    if page_table.ndim != 2 or not page_table.size or any(table.shape != page_table.shape[:1] for table in tables):
        raise ValueError(
            "page_table must be a non-empty [rows, pages], and starts, lengths and context [rows], "
            f"got {page_table.shape} and {[table.shape for table in tables]}"
        )
    if not all(jnp.issubdtype(table.dtype, jnp.integer) for table in packing):
        raise ValueError("page_table, starts, lengths and context must hold integers")
