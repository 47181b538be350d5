"""Random batches of a given size, on which the kernels are checked against XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

# Larger sizes change no kernel's tiles, only its grid, and a check must fit beside its caller's memory.
MOST_TOKENS = 8192
MOST_PAGES = 1024


def step_size(tokens: int, rows: int = 1, pages: int = 1) -> tuple[int, int, int]:
    """The tokens, the rows and the width of the page table at which a step of this size is checked."""
    return min(tokens, MOST_TOKENS), min(rows, MOST_TOKENS), min(pages, MOST_PAGES)


def random_spans(tokens: int, rows: int) -> Int32[np.ndarray, "2 rows"]:
    """Starts and lengths. With a row for each token it is a decode. Otherwise the first is long, and a gap follows it.

    Where there are several rows, the last is padding.
    """
    if tokens == rows:
        starts, lengths = np.arange(rows), np.ones(rows)
    else:
        starts = np.sort([0, *np.random.default_rng(0).integers(tokens // 2, tokens + 1, rows - 1)])
        lengths = np.diff(starts, append=tokens)
        lengths[0] -= lengths[0] > 1
    lengths[-1] *= rows < 3
    return np.array([starts, lengths], np.int32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: DTypeLike) -> Float[Array, "*shape"]:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def whole_numbers(seed: int, shape: tuple[int, ...], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """From -1 to 1. The tensor cores sum their products exactly, so both versions then round and rank alike."""
    return jax.random.randint(jax.random.key(seed), shape, -1, 2, jnp.int8).astype(dtype)
