"""What the engine asks of a method of drafting.

All that a proposer knows of a sequence lies in that sequence's pages, and what a page holds depends only on the tokens
up to its end. So prefix caching, forks and preemption need nothing of their own, and a rejected token is undone by
being written over.
"""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int

from minimax_jax.model.batch import Batch
from minimax_jax.model.layers.linear import Embedding
from pallas_kernels.attention import PAGE_SIZE

NO_DRAFT = -1

Drafts = Int[Array, "rows count"]
AuxHidden = Float32[Array, "tokens layers*hidden"]


class Target(NamedTuple):
    """The target's matrices that a draft may share."""

    embed_tokens: Embedding
    lm_head: Embedding


class Anchors(NamedTuple):
    """Each row's latest token, which the target has yet to be fed. A row with no `room` drafts nothing of use."""

    tokens: Int[Array, " rows"]
    positions: Int[Array, " rows"]
    page_table: Int[Array, "rows pages"]
    room: Int[Array, " rows"]
    """The number of positions that have a page."""

    def pages(self, positions: Int[Array, "rows width"]) -> Int[Array, "rows width"]:
        """-1 where there is none."""
        found = jnp.take_along_axis(self.page_table, positions // PAGE_SIZE, axis=1, mode="clip")
        return jnp.where((positions >= 0) & (positions < self.room[:, None]), found, -1)


class Proposer(nnx.Module):
    """`update` and `propose` run inside `shard_map`, and each group has a proposer of its own."""

    length: int
    """The most tokens in a draft."""
    aux_layers: tuple[int, ...] = ()
    """It is shown the target's residual after this many layers, for each."""
    kv_cache_dtype: DTypeLike | None = None
    """As the user gave it, or None for the target's."""

    @property
    def lookahead(self) -> int:
        """The positions past the latest token that drafting or verifying may write."""
        return self.length

    def passes(self, count: int) -> int:
        """How often a draft of `count` tokens reads the proposer's weights."""
        return 0

    @abc.abstractmethod
    def describe_cache(self, pages: int, kv_dtype: DTypeLike) -> Any:
        """A tree of `KVPages`, and of arrays that have a row for each page."""

    @abc.abstractmethod
    def update(self, cache: Any, target: Target, batch: Batch, aux: AuxHidden | None, ends: Int[Array, " rows"]) -> Any:
        """Take in a step's tokens. Those of a row were kept up to the position `ends[row]`."""

    @abc.abstractmethod
    def propose(self, cache: Any, target: Target, anchors: Anchors, count: int) -> tuple[Any, Drafts]:
        """The tokens that are likely to follow the anchors. A shorter draft is padded with `NO_DRAFT`."""
