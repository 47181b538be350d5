"""Prompt lookup: find the sequence's longest ending that has occurred before, and draft what first followed it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from minimax_jax.engine.speculation.proposer import NO_DRAFT, Anchors, AuxHidden, Drafts, Proposer, Target
from minimax_jax.model.batch import Batch
from minimax_jax.model.sharding import AnyMesh, sharding
from pallas_kernels.attention import PAGE_SIZE
from pallas_kernels.dispatch import with_cpu_form

TokenPages = Int[Array, "pages page_size"]
Match = tuple[Int[Array, " rows"], Int[Array, " rows"]]
"""Its length, and the position at which it ends."""


class Ngram(Proposer):
    default_length = 7

    def __init__(self, mesh: AnyMesh, length: int, least: int, most: int) -> None:
        self.mesh, self.length, self.least, self.most = mesh, length, least, most

    def describe_cache(self, pages: int, kv_dtype: DTypeLike) -> Any:
        return jax.ShapeDtypeStruct((pages, PAGE_SIZE), jnp.int32, sharding=sharding(self.mesh, ("batch",)))

    def update(self, cache: TokenPages, target: Target, batch: Batch, aux: AuxHidden | None, ends: Array) -> TokenPages:
        return _write(cache, batch.pages, batch.positions, batch.tokens)

    def propose(self, cache: TokenPages, target: Target, anchors: Anchors, count: int) -> tuple[TokenPages, Drafts]:
        latest = jnp.where(anchors.positions < anchors.room, anchors.positions, -1)[:, None]
        cache = _write(cache, anchors.pages(latest), latest, anchors.tokens[:, None])

        def read(positions: Int[Array, "rows width"]) -> Int[Array, "rows width"]:
            found = cache[anchors.pages(positions), positions % PAGE_SIZE]
            return jnp.where((positions >= 0) & (positions <= latest), found, NO_DRAFT)

        ending, pages = read(latest - jnp.arange(self.most)), _pages_at_once(anchors.page_table.shape[1])

        def search(span: Array, best: Match) -> Match:
            """Among the n-grams that end in this span of pages. They may begin in the page before."""
            places = span * pages + jnp.arange(-1, pages)
            tokens = cache[anchors.page_table.at[:, places].get(mode="clip")].reshape(len(latest), -1)
            ends = span * pages * PAGE_SIZE + jnp.arange(pages * PAGE_SIZE)
            same, lengths = ends < latest, jnp.int32(0)
            for back in range(self.most):
                same &= (tokens[:, PAGE_SIZE - back :][:, : len(ends)] == ending[:, back, None]) & (ends >= back)
                lengths += same
            longer = lengths.max(1) > best[0]
            return jnp.where(longer, lengths.max(1), best[0]), jnp.where(longer, ends[lengths.argmax(1)], best[1])

        spans = latest.max() // (pages * PAGE_SIZE) + 1
        length, end = lax.fori_loop(0, spans, search, (jnp.zeros_like(anchors.tokens),) * 2)
        return cache, jnp.where((length >= self.least)[:, None], read(end[:, None] + 1 + jnp.arange(count)), NO_DRAFT)


@with_cpu_form(lambda width: min(width, 8))
def _pages_at_once(width: int) -> int:
    """The search goes only as far as the longest sequence, and a GPU pays more for each turn of its loop."""
    return min(width, 256)


def _write(cache: TokenPages, pages: Array, positions: Array, tokens: Array) -> TokenPages:
    return cache.at[pages, positions % PAGE_SIZE].set(tokens, mode="drop", wrap_negative_indices=False)
