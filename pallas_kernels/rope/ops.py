"""The public op, and the choice of its implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pallas_kernels import dispatch
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, check_pages, empty_pages, read_blocks
from pallas_kernels.attention.tiles import HEAD_DIM
from pallas_kernels.checking import Check
from pallas_kernels.common.random_steps import normal
from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.rope.xla import HeadLayout, Heads, Norms, Projected

MOST_HEADS = 16384
"""Over all tokens. Past this the work outweighs its launches, and XLA's wider loads do better."""

implementation = functools.partial(dispatch.implementation, __package__)


def rotate_and_cache(
    projected: Projected,
    cache: KVPages,
    pages: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
    norms: Norms,
    layout: HeadLayout,
    *,
    kernels: Kernels = "auto",
) -> tuple[list[Heads], KVPages]:
    """`rotate_heads`, and `write_pages` of the keys and values. Gives the queries and any index queries."""
    check_pages(cache)
    if projected.shape != (shape := (len(positions), sum(heads * dim for heads, dim in layout.shapes))):
        raise ValueError(f"projected must be {list(shape)} for this layout, got {list(projected.shape)}")
    if cache.keys.shape[1::2] != layout[1:3] or (cache.index_keys is None) != (not layout.index_dim):
        raise ValueError(f"a cache of shape {list(cache.keys.shape)} does not suit {layout}")
    choice: Choice = "xla"
    if projected.size <= MOST_HEADS * HEAD_DIM:
        kind = "none" if norms.q is None else "head" if norms.squares is None else "whole"
        check = Check("the QK norm and RoPE", _sample, (tuple(layout), cache.dtype.name, kind), (len(projected),))
        choice = "pallas" if dispatch.select(check, kernels, _obstacle(layout, cache)) == "pallas" else "xla"
    return _run(projected, cache, pages.astype(jnp.int32), positions.astype(jnp.int32), norms, layout, choice)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _run(
    projected: Array, cache: KVPages, pages: Array, positions: Array, norms: Norms, layout: HeadLayout, choice: Choice
) -> tuple[list[Heads], KVPages]:
    return implementation(choice).rotate_and_cache(projected, cache, pages, positions, norms, layout)


def _obstacle(layout: HeadLayout, cache: KVPages) -> str | None:
    if widths := {dim for _, dim in layout.shapes} - {HEAD_DIM}:
        return f"the kernels need heads {HEAD_DIM} wide, not {min(widths)}"
    return "Hopper has no float8_e4m3fnuz, which is AMD's format" if cache.dtype == jnp.float8_e4m3fnuz else None


def _sample(choice: Choice, fields: list, stored: str, kind: str, tokens: int) -> list[Array]:
    """Each page is one row of the result, so that a value which rounds to the next FP8 code does not fail it."""
    layout, rng = HeadLayout(*fields), np.random.default_rng(0)
    sizes = [heads * dim if kind == "whole" else dim for heads, dim in layout.shapes]
    weights = [1 + normal(seed, (size,), "float32") / 4 for seed, size in enumerate(sizes) if seed != 2]
    norms = Norms(*weights[: len(weights) * (kind != "none")])
    if kind == "whole":
        norms = norms._replace(
            squares=jnp.asarray(layout.dim * (1 + rng.random((tokens, sum(layout[:2])), np.float32)))
        )
    positions = rng.permutation(tokens).astype(np.int32)
    pages = np.where(np.arange(tokens) % 5 == 4, -1, positions // PAGE_SIZE).astype(np.int32)
    count, index = tokens // PAGE_SIZE + 1, {"index_dim": layout.index_dim, "index_dtype": layout.dtype}
    cache = empty_pages(count, layout.kv_heads, layout.dim, stored, **index)  # type: ignore[arg-type]
    projected = normal(9, (tokens, sum(heads * dim for heads, dim in layout.shapes)), "float32")
    queries, cache = _run(projected, cache, pages, positions + 1000 * PAGE_SIZE, norms, layout, choice)
    written = read_blocks(cache, (jnp.arange(count),), jnp.int32(0), jnp.float32)
    return [*queries, *written, *jax.tree.leaves(cache.index_keys)]
