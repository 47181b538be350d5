"""Sequences packed along one axis: row r owns `lengths[r]` tokens from `starts[r]` on, after `context[r]` earlier ones.

Starts ascend. Sequences may be empty and may leave gaps.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_kernels.attention.pages import PAGE_SIZE

PerRow = Int[Array, " rows"]


class Packing(NamedTuple):
    page_table: Int[Array, "rows pages"]
    starts: PerRow
    lengths: PerRow
    context: PerRow

    def within_bounds(self, tokens: int) -> "Packing":
        """As int32, less any tokens past the end of the axis or of the table, since the kernels check no bounds."""
        page_table, starts, lengths, context = (x.astype(jnp.int32) for x in self)
        capacity = page_table.shape[1] * PAGE_SIZE
        starts, context = jnp.clip(starts, 0, tokens), jnp.clip(context, 0, capacity)
        lengths = jnp.clip(lengths, 0, jnp.minimum(tokens - starts, capacity - context))
        return Packing(page_table, starts, lengths, context)

    @property
    def spans(self) -> tuple[PerRow, PerRow, PerRow]:
        return self.starts, self.lengths, self.context


class Bounds(NamedTuple):
    """Where rows have equally many queries: each sees the positions from its begin up to its end."""

    begins: Int[Array, "*rows queries"]
    ends: Int[Array, "*rows queries"]

    @staticmethod
    def up_to(ends: Int[Array, "*rows queries"]) -> "Bounds":
        return Bounds(jnp.zeros_like(ends), ends)

    def pages(self) -> tuple[Int[Array, "*rows"], Int[Array, "*rows"]]:
        """The first page that any query of a row sees, and the number of pages from there to the last."""
        live = self.begins < self.ends
        stop = -(-jnp.where(live, self.ends, 0).max(-1) // PAGE_SIZE)
        first = jnp.where(live, self.begins // PAGE_SIZE, stop[..., None]).min(-1)
        return first, stop - first

    def contain(self, positions: Int[Array, "*rows keys"]) -> Bool[Array, "*rows queries keys"]:
        return (positions[..., None, :] >= self.begins[..., None]) & (positions[..., None, :] < self.ends[..., None])


def locate_tokens(
    tokens: int, starts: PerRow, lengths: PerRow, context: PerRow
) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """Each token's row, and its position in that row's sequence or -1 if it lies in a gap."""
    index = jnp.arange(tokens)
    row = jnp.maximum(jnp.sum(starts <= index[:, None], axis=1) - 1, 0)
    offset = index - starts[row]
    return row, jnp.where((offset >= 0) & (offset < lengths[row]), context[row] + offset, -1)


def map_query_tiles(
    function: Callable[[Array, Int[Array, " tile"], Array], Array], q: Array, packing: Packing, tile: int, out: Array
) -> Array:
    """Fill `out` with `function(queries, positions, row)` over tiles that each begin inside one sequence.

    A tile may run past its sequence. Those queries get position -1, and their results are discarded.
    """
    starts, lengths, context = packing.spans
    tokens, tiles = len(q), -(-lengths // tile)
    tile_ends = jnp.cumsum(tiles)

    def step(index: Array, out: Array) -> Array:
        row = jnp.sum(tile_ends <= index)
        offsets = (index - tile_ends[row] + tiles[row]) * tile + jnp.arange(tile)
        live = offsets < lengths[row]
        places = jnp.where(live, starts[row] + offsets, tokens)
        new = function(q.at[places].get(mode="clip"), jnp.where(live, context[row] + offsets, -1), row)
        return out.at[places].set(new, mode="drop")

    return lax.fori_loop(0, tile_ends[-1], step, out)
