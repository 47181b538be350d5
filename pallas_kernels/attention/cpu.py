"""Dense attention in XLA for a CPU, which takes one sequence at a time so that each costs only its own context."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from pallas_kernels.attention.packing import Bounds, Packing, PerRow, map_query_tiles
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, Queries, product_dtype, read_blocks
from pallas_kernels.attention.softmax import Running

SPAN_PAGES = 4


def paged_decode(q: Array, cache: KVPages, page_table: Array, ends: PerRow) -> Float32[Array, "rows heads dim"]:
    return paged_attention(q, cache, Packing(page_table, jnp.arange(len(q)), jnp.minimum(ends, 1), ends - 1), tile=1)


def paged_verify(q: Array, cache: KVPages, page_table: Array, bounds: Bounds) -> Float32[Array, "rows width heads dim"]:
    (_, kv_heads, _, dim), dtype = cache.keys.shape, product_dtype(q, cache.keys)

    def attend_row(row: tuple[Array, Array, Bounds]) -> Array:
        queries, pages, own = row
        queries = queries.astype(dtype).reshape(len(queries), kv_heads, -1, dim).transpose(1, 2, 0, 3)

        def meet_page(page: Array, running: Running) -> Running:
            k, v = read_blocks(cache, (pages[page], jnp.arange(kv_heads), 0), page, dtype)
            return running.meet(queries, k, v, own.contain(page * PAGE_SIZE + jnp.arange(PAGE_SIZE)))

        first, count = own.pages()
        running = lax.fori_loop(first, first + count, meet_page, Running.start(queries.shape))
        return running.result().transpose(2, 0, 1, 3).reshape(q.shape[1:])

    return lax.map(attend_row, (q, page_table, bounds))


def paged_attention(q: Queries, cache: KVPages, packing: Packing, tile: int) -> Float32[Array, "tokens heads dim"]:
    """Spans of pages that a whole tile sees need no mask. The pages after them are taken singly, with one."""
    (_, kv_heads, _, dim), dtype, tile = cache.keys.shape, product_dtype(q, cache.keys), min(tile, len(q))

    def attend_tile(queries: Array, positions: Array, row: Array) -> Array:
        queries = queries.astype(dtype).reshape(tile, kv_heads, -1, dim).transpose(1, 2, 0, 3)

        def load(first: Array, count: int) -> tuple[Array, ...]:
            pages = packing.page_table.at[row, first + jnp.arange(count)].get(mode="clip")
            found = read_blocks(cache, (pages, jnp.arange(kv_heads)[:, None]), first, dtype)
            return tuple(x.reshape(kv_heads, -1, dim) for x in found)

        def meet_span(span: Array, running: Running) -> Running:
            return running.meet(queries, *load(span * SPAN_PAGES, SPAN_PAGES))

        def meet_page(page: Array, running: Running) -> Running:
            k, v = load(page, 1)
            return running.meet(queries, k, v, page * PAGE_SIZE + jnp.arange(PAGE_SIZE) <= positions[:, None])

        running, spans = Running.start(queries.shape), (positions[0] + 1) // (SPAN_PAGES * PAGE_SIZE)
        if packing.page_table.shape[1] >= SPAN_PAGES:
            running = lax.fori_loop(0, spans, meet_span, running)
        running = lax.fori_loop(spans * SPAN_PAGES, positions.max() // PAGE_SIZE + 1, meet_page, running)
        return running.result().transpose(2, 0, 1, 3).reshape(tile, -1, dim)

    return map_query_tiles(attend_tile, q, packing, tile, jnp.zeros(q.shape, jnp.float32))
