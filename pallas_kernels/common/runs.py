"""A loop over items in order of their keys, a tile of items with one key at a time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

Carry = TypeVar("Carry")

SKIPPED = 2**31 - 1


class Run(NamedTuple):
    key: Int[Array, ""]
    members: Int[Array, " size"]
    """The items' indices. Places that they do not fill hold the number of items, which is out of range."""


def sort_items(keys: Int[Array, " items"], spare: int) -> tuple[Int[Array, " places"], Int[Array, " places"]]:
    """The keys in order, and whose each is. Negative ones come last as `SKIPPED`, with `spare` more of those."""
    keys = jnp.pad(jnp.where(keys >= 0, keys, SKIPPED), (0, spare), constant_values=SKIPPED)
    return lax.sort_key_val(keys, jnp.arange(len(keys)))


def fold_runs(
    visit: Callable[[Carry, Run], Carry], start: Carry, keys: Int[Array, " items"], size: int, small: int | None = None
) -> Carry:
    """Visit every item whose key is not negative. With `small`, what would half fill a tile goes in tiles that size."""
    ordered, order = sort_items(keys, size)

    def step(size: int, state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        first, carry = state
        window, members = (lax.dynamic_slice_in_dim(column, first, size) for column in (ordered, order))
        filled = window == window[0]
        return first + filled.sum(), visit(carry, Run(window[0], jnp.where(filled, members, len(keys))))

    def unfinished(state: tuple[Array, Carry]) -> Array:
        return ordered[state[0]] != SKIPPED

    def plenty(state: tuple[Array, Carry]) -> Array:
        return ordered[state[0] + size // 2] == ordered[state[0]]

    def in_both_sizes(small: int, state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        state = lax.while_loop(lambda state: unfinished(state) & plenty(state), partial(step, size), state)
        return lax.while_loop(lambda state: unfinished(state) & ~plenty(state), partial(step, small), state)

    body = partial(in_both_sizes, small) if small else partial(step, size)
    return lax.while_loop(unfinished, body, (jnp.int32(0), start))[1]
