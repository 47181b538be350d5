"""Index queries gathered into tiles that each lie in one sequence, since wgmma can only be fed from aligned rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from pallas_kernels.attention.packing import Packing, locate_tokens
from pallas_kernels.attention.pages import PAGE_SIZE


class QueryTiles(NamedTuple):
    q: Float[Array, "tiles queries dim"]
    """Token by token, then head by head."""
    own: Int32[Array, "tiles queries"]
    """The block that each query lies in, or -1 for padding."""
    row: Int32[Array, " tiles"]


def one_token_each(index_q: Float[Array, "tokens kv_heads dim"], packing: Packing, queries: int) -> QueryTiles:
    row, positions = locate_tokens(len(index_q), *packing.spans)
    return _pad(index_q[:, None], positions[:, None], row, queries)


def runs_of_tokens(
    index_q: Float[Array, "tokens kv_heads dim"], packing: Packing, queries: int
) -> tuple[QueryTiles, Int32[Array, "tokens kv_heads"]]:
    """Also where each query went, counting through all tiles, or -1 if it lies in a gap."""
    (tokens, heads, _), (starts, lengths, context) = index_q.shape, packing.spans
    size, zeros = queries // heads, jnp.zeros_like(context)
    counts = -(-lengths // size)
    first_tile = jnp.cumsum(counts) - counts

    row, offset = locate_tokens(tokens, starts, lengths, zeros)
    first_place = (first_tile[row] + offset // size) * queries + offset % size * heads
    places = jnp.where(offset[:, None] >= 0, first_place[:, None] + jnp.arange(heads), -1)

    # The rows own tiles just as they own tokens.
    row, tile = locate_tokens(tokens // size + len(starts), first_tile, counts, zeros)
    offsets = tile[:, None] * size + jnp.arange(size, dtype=jnp.int32)
    positions = jnp.where((offsets >= 0) & (offsets < lengths[row, None]), context[row, None] + offsets, -1)
    return _pad(index_q.at[starts[row, None] + offsets].get(mode="clip"), positions, row, queries), places


def _pad(
    q: Float[Array, "tiles size kv_heads dim"], positions: Int32[Array, "tiles size"], row: Array, queries: int
) -> QueryTiles:
    tiles, size, heads, dim = q.shape
    padding = (0, 0), (0, queries - size * heads)
    own = jnp.pad(jnp.repeat(positions // PAGE_SIZE, heads, axis=1), padding, constant_values=-1)
    return QueryTiles(jnp.pad(q.reshape(tiles, -1, dim), (*padding, (0, 0))), own, row.astype(jnp.int32))
