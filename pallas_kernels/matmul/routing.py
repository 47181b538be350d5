"""Where each of the tokens' choices goes among tiles of rows, when each tile belongs to one expert."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.matmul.tiles import TILES


class Routes(NamedTuple):
    experts: Int32[Array, " tiles"]
    """Each tile's expert. A tile whose expert is outside the stack has no work."""
    sources: Int32[Array, " rows"] | None
    """The token in each row, with token 0 in the spare rows. None if there is nothing left to gather."""
    rows: Int32[Array, "tokens chosen"]
    """Each choice's row, or -1 if its expert is outside the stack."""


def route(choices: Int32[Array, "tokens chosen"], count: int, size: int) -> Routes:
    """Give each of `count` experts as many tiles of `size` rows as its choices need."""
    tokens, chosen = choices.shape
    here = (choices >= 0) & (choices < count)
    if tokens == 1:
        # Each choice is a tile, so the first kernel has nothing to wait for.
        return Routes(choices[0], None, jnp.where(here, jnp.arange(chosen, dtype=jnp.int32) * size, -1))

    keys = jnp.where(here, choices, count).ravel()
    ranks, totals = _rank(keys, count)
    needed = (totals + size - 1) // size
    tiles = most_tiles(keys.size, count, size)
    ends = _sum_before(needed) + needed
    first_rows = ((ends - needed) * size).at[keys].get(mode="clip")
    rows = jnp.where(here.ravel(), first_rows + ranks, -1)
    sources = jnp.zeros(tiles * size, jnp.int32).at[rows]
    return Routes(
        experts=(jnp.arange(tiles)[:, None] >= ends).sum(1, dtype=jnp.int32),
        sources=sources.set(jnp.arange(keys.size, dtype=jnp.int32) // chosen, mode="drop", wrap_negative_indices=False),
        rows=rows.reshape(choices.shape),
    )


def most_tiles(choices: int, count: int, size: int) -> int:
    """The worst routing opens a tile for every expert with one choice each, and fills tiles with the rest."""
    opened = min(count, choices)
    return opened + (choices - opened) // size


def _rank(keys: Int32[Array, " N"], count: int) -> tuple[Int32[Array, " N"], Int32[Array, " count"]]:
    """How many equal keys come before each, and how many there are of each value below `count`.

    A GPU does these comparisons in a few launches, where a sort would take many.
    """
    width = min(len(keys), TILES.ranked_together)
    groups = jnp.pad(keys, (0, -len(keys) % width), constant_values=count).reshape(-1, width)
    within = ((groups[:, :, None] == groups[:, None, :]) & jnp.tri(width, k=-1, dtype=bool)).sum(2, dtype=jnp.int32)
    counts = (groups[:, None, :] == jnp.arange(count)[:, None]).sum(2, dtype=jnp.int32)
    earlier = jnp.take_along_axis(_sum_before(counts), groups, axis=1, mode="clip")
    return (within + earlier).ravel()[: len(keys)], counts.sum(0, dtype=jnp.int32)


def _sum_before(values: Int32[Array, "N *rest"]) -> Int32[Array, "N *rest"]:
    return jnp.cumsum(values, axis=0, dtype=jnp.int32) - values
