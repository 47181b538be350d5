"""Each query's best blocks so far, in registers. The higher score wins, and between equal scores the earlier block."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.common.mosaic import WGMMA, iota

# Later than every block. It and the numbers above it mark places that hold none.
NO_BLOCK = 2**30


class Candidates(NamedTuple):
    """A row's blocks are distinct and in no order. An empty place scores minus infinity."""

    scores: Float32[Array, "queries places"]
    blocks: Int32[Array, "queries places"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Candidates":
        return cls(plgpu.layout_cast(jnp.full(shape, -jnp.inf, jnp.float32), WGMMA), NO_BLOCK + iota(shape, 1))

    def where(self, condition: Bool[Array, "..."], other: "Candidates") -> "Candidates":
        return Candidates(*(jnp.where(condition, a, b) for a, b in zip(self, other, strict=True)))


def offer(held: Candidates, score: Float32[Array, " queries"], block: Int32[Array, ""]) -> Candidates:
    """Let a block take the place of each query's worst, if it scores higher. It must be later than all those held."""
    shape = held.scores.shape
    lowest, score = _across(held.scores.min(1), shape), _across(score, shape)
    worst = _across(jnp.where(held.scores == lowest, held.blocks, -1).max(1), shape)
    return Candidates(score, block).where((held.blocks == worst) & (score > lowest), held)


def best(lists: Sequence[Candidates], top: int, pooled: bool) -> Candidates:
    """The `top` best of several lists, found one by one.

    With `pooled`, all rows hold candidates of one query, and every row gets its result.
    """
    shape = lists[0].scores.shape

    def highest(arrays: list[Array]) -> Array:
        each = functools.reduce(jnp.maximum, arrays).max(1)
        return plgpu.layout_cast(jnp.broadcast_to(each.max(), shape), WGMMA) if pooled else _across(each, shape)

    def take(place: Array, carry: tuple[list[Array], Candidates]) -> tuple[list[Array], Candidates]:
        left, taken = carry
        score = highest(left)
        block = -highest([jnp.where(x == score, -each.blocks, -NO_BLOCK) for x, each in zip(left, lists, strict=True)])
        left = [jnp.where(each.blocks == block, -jnp.inf, x) for x, each in zip(left, lists, strict=True)]
        return left, Candidates(score, block).where((iota(shape, 1) == place) & (score > -jnp.inf), taken)

    return lax.fori_loop(0, top, take, ([each.scores for each in lists], Candidates.empty(shape)))[1]


def in_order(blocks: Int32[Array, "queries places"], top: int) -> Int32[Array, "queries places"]:
    """Each row's blocks in rising order, then -1."""

    def take(place: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        left, taken = carry
        block = _across(left.min(1), left.shape)
        found = (iota(left.shape, 1) == place) & (block < NO_BLOCK)
        return jnp.where(left == block, NO_BLOCK, left), jnp.where(found, block, taken)

    return lax.fori_loop(0, top, take, (blocks, plgpu.layout_cast(jnp.full_like(blocks, -1), WGMMA)))[1]


def _across(each_query: Array, shape: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(each_query, shape, (0,))
