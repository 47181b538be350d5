"""Sorting rows into tiles that each belong to one group."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class Tiles(NamedTuple):
    """Where rows go. An index past the end stands for padding, or for a row in no group."""

    groups: Int[Array, " tiles"]
    """The group of each tile. Tiles in use come first, and the rest have -1."""
    sources: Int[Array, "tiles tile_size"]
    """The row that fills each place."""
    places: Int[Array, " rows"]
    """The place of each row, counting through all tiles."""


def tile_size(rows_per_group: float) -> int:
    """A tile with room for an average group twice over, so that most weights are read once."""
    return next((size for size in (4, 8, 16, 32, 64) if size >= 2 * rows_per_group), 128)


def sort_into_tiles(groups: Int[Array, " rows"], num_groups: int, size: int) -> Tiles:
    """Give every row a place, however uneven the groups. Rows whose group is not in `range(num_groups)` get none."""
    rows = groups.shape[0]
    most_tiles = min(rows, (rows + num_groups * (size - 1)) // size)
    groups = jnp.where((groups >= 0) & (groups < num_groups), groups, num_groups)
    counts = jnp.bincount(groups, length=num_groups + 1)
    tiles = -(-counts // size)
    tile_ends = jnp.cumsum(tiles)

    order = jnp.argsort(groups)
    group = groups[order]
    rank = jnp.arange(rows) - (jnp.cumsum(counts) - counts)[group]
    place = jnp.where(group < num_groups, (tile_ends - tiles)[group] * size + rank, most_tiles * size)
    tile_groups = jnp.sum(tile_ends[:num_groups] <= jnp.arange(most_tiles)[:, None], axis=1)
    return Tiles(
        groups=jnp.where(tile_groups < num_groups, tile_groups, -1),
        sources=jnp.full(most_tiles * size, rows).at[place].set(order, mode="drop").reshape(most_tiles, size),
        places=jnp.zeros_like(place).at[order].set(place),
    )
