"""Sparse prefill in XLA for a CPU: block by block, each against the queries that chose it.

Loading a block for every query would cost more than the products. Sorted by block, the choices fill whole tiles.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from pallas_kernels.attention.pages import PAGE_SIZE, Blocks, KVPages, Queries, product_dtype, read_blocks
from pallas_kernels.attention.softmax import Running
from pallas_kernels.common.runs import Run, fold_runs

TILE = 256


def attend_by_block(
    q: Queries,
    cache: KVPages,
    blocks: Blocks,
    page_table: Int[Array, "rows pages"],
    rows: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
    block_size: int,
) -> Float32[Array, "tokens heads dim"]:
    (tokens, kv_heads, chosen), per_page = blocks.shape, PAGE_SIZE // block_size
    # One sequence's block in one head is one key, and a query is one token's group of heads.
    places = len(page_table), page_table.shape[1] * per_page, kv_heads
    keys = (rows[:, None, None] * places[1] + blocks) * kv_heads + jnp.arange(kv_heads)[:, None]
    queries = q.astype(product_dtype(q, cache.keys)).reshape(tokens * kv_heads, -1, q.shape[-1])

    def visit(running: Running, run: Run) -> Running:
        row, block, head = jnp.unravel_index(run.key, places)
        page, owners = page_table[row, block // per_page], run.members // chosen
        k, v = read_blocks(cache, (page, head, block % per_page), run.key, queries.dtype, block_size)
        ends = positions.at[owners // kv_heads].get(mode="fill", fill_value=-1)
        visible = block * block_size + jnp.arange(block_size) <= ends.repeat(queries.shape[1])[:, None]

        def take(x: Array) -> Array:
            return x.at[owners].get(mode="clip").reshape(1, len(visible), -1)

        def put(x: Array, new: Array) -> Array:
            return x.at[owners].set(new.reshape(-1, *x.shape[1:]), mode="drop")

        after = jax.tree.map(take, running).meet(take(queries), k, v, visible)
        return jax.tree.map(put, running, after)

    keys = jnp.where(blocks >= 0, keys, -1).ravel()
    sizes = (TILE, TILE // 4) if tokens >= TILE else (min(TILE // 4, tokens),)
    return fold_runs(visit, Running.start(queries.shape), keys, *sizes).result().reshape(q.shape)
