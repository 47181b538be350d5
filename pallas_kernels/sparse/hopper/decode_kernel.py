"""Decoding, in which tokens share no keys, so each loads its own blocks.

A block of `sparse_splits` owns a part of the list of one token and KV head, as small a part as fills the GPU. It runs
`attend_pages`, whose file gives the tiling and says why it is safe. `merge_splits` then joins the parts.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import dispatch
from pallas_kernels.attention.hopper.merge_kernel import merge_splits
from pallas_kernels.attention.hopper.page_loop import Scalar, Scratch, attend_pages, in_groups, store_transposed
from pallas_kernels.attention.packing import Packing, locate_tokens
from pallas_kernels.attention.pages import PAGE_SIZE, Blocks, KVPages, Queries
from pallas_kernels.attention.tiles import HEAD_DIM, TILES
from pallas_kernels.common.mosaic import Interpret, Ref, kernel, store_small
from pallas_kernels.dispatch import launcher


def attend_by_token(q: Queries, cache: KVPages, blocks: Blocks, packing: Packing, dtype: DTypeLike) -> Queries:
    return launcher(functools.partial(_launch, dtype))(q, cache, blocks, packing)


def _launch(
    dtype: DTypeLike, q: Queries, cache: KVPages, blocks: Blocks, packing: Packing, *, interpret: Interpret
) -> Queries:
    tokens, kv_heads, chosen = blocks.shape
    groups, pairs = in_groups(q, kv_heads), tokens * kv_heads
    resident = dispatch.multiprocessors() * TILES.decode_blocks(cache.dtype.itemsize)
    parts = pl.cdiv(chosen, pl.cdiv(chosen, max(resident // pairs, 1)))  # so that none is left with nothing
    slots = (pairs * parts, groups.shape[2])

    out = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*slots, HEAD_DIM), slots)]
    scratch = Scratch.build(groups.shape[2], q.dtype, cache, TILES.decode_stages)
    attend = kernel(_sparse_splits, interpret, {"slot": pairs * parts}, out, scratch)
    partial, log_totals = attend(groups, cache, blocks, packing.page_table, *locate_tokens(tokens, *packing.spans))
    first, counts = parts * jnp.arange(pairs, dtype=jnp.int32), jnp.full(pairs, parts, jnp.int32)
    return merge_splits(partial, log_totals, first, counts, q.shape[1] // kv_heads, dtype, interpret).reshape(q.shape)


def _sparse_splits(
    q: Float[Ref, "tokens kv_heads group dim"],
    cache: KVPages,
    blocks: Int32[Ref, "tokens kv_heads chosen"],
    page_table: Int32[Ref, "rows pages"],
    rows: Int32[Ref, " tokens"],
    positions: Int32[Ref, " tokens"],
    partial: Float32[Ref, "slots group dim"],
    log_totals: Float32[Ref, "slots group"],
    scratch: Scratch,
) -> None:
    (tokens, kv_heads, chosen), slot = blocks.shape, lax.axis_index("slot")
    parts = partial.shape[0] // (tokens * kv_heads)
    pair, part = lax.div(slot, parts), lax.rem(slot, parts)
    token, head = lax.div(pair, kv_heads), lax.rem(pair, kv_heads)
    row, position = rows[token], positions[token]

    def block_at(place: Scalar | int) -> tuple[Scalar, Array]:
        """Entries are dealt out in turn, so a short list is shared too. Also whether there is anything to see."""
        entry = part + place * parts
        block = blocks[token, head, jnp.minimum(entry, chosen - 1)]
        return block, (entry < chosen) & (block >= 0) & (block < lax.div(position + PAGE_SIZE, PAGE_SIZE))

    def locate(place: Scalar) -> tuple[Scalar, Scalar]:
        block, seen = block_at(place)
        return page_table[row, jnp.where(seen, block, 0)], jnp.where(seen, position + 1 - block * PAGE_SIZE, 0)

    reach = [jnp.where(block_at(place)[1], place + 1, 0) for place in range(pl.cdiv(chosen, parts))]
    out, log_total = attend_pages(q.at[token, head], cache, head, functools.reduce(jnp.maximum, reach), locate, scratch)
    store_transposed(partial.at[slot], out)
    store_small(log_totals.at[slot], log_total)
