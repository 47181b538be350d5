"""Runs the vision tower for the chunks of a step, and leaves their embeddings where that step reads them."""

import functools
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from minimax_jax.engine.sequence import Chunk
from minimax_jax.model.cache import allocate
from minimax_jax.model.sharding import sharding, ways
from minimax_jax.model.vision import BUCKETS, PATCHES_A_TOKEN, Vision, buckets_for, padding

KEPT_TOKENS = BUCKETS[-1] // PATCHES_A_TOKEN
"""Recent embeddings are kept up to this many rows, so that an image which spans chunks is encoded once."""

Media = Float[Array, "tokens hidden"]
Order = tuple[Any, ...]


class Encoder:
    """Every host carries out the same orders, so all keep the same embeddings."""

    def __init__(self, vision: Vision, step_tokens: int, hidden_size: int, max_model_len: int) -> None:
        self.vision, self._kept = vision, OrderedDict[bytes, Media]()
        shape, self._step_tokens = (ways(vision.mesh, "batch") * step_tokens, hidden_size), step_tokens
        self.described = jax.ShapeDtypeStruct(shape, vision.dtype, sharding=sharding(vision.mesh, ("batch",)))
        self.buckets = buckets_for(max_model_len)
        self.encoded = 0
        """The segments that have gone through the tower."""
        self._media: Media | None = None

    @property
    def media(self) -> Media:
        """A row for each token of a step, of which only the placeholders' are read. Ctrl-C may have cost the last."""
        if self._media is None or self._media.is_deleted():
            self._media = allocate(self.described)
        return self._media

    def orders(self, groups: list[list[Chunk]]) -> Iterator[Order]:
        """Each must be carried out before the next is asked for. Every group encodes every image."""
        for group, chunks in enumerate(groups):
            yield from self._orders(chunks, group * self._step_tokens)

    def _orders(self, chunks: list[Chunk], offset: int) -> Iterator[Order]:
        for chunk in chunks:
            for start, length, segment, first in chunk.placeholders:
                # With the salt in it, no client can time what another has sent.
                key = hashlib.sha256(segment.digest + ascii(chunk.sequence.cache_salt).encode()).digest()
                if key not in self._kept:
                    yield "encode", np.frombuffer(key, np.uint8), *segment.patches()
                yield "place", np.frombuffer(key, np.uint8), np.int32([first, offset + start, length])
            offset += chunk.length

    def warm_up_orders(self) -> Iterator[Order]:
        for size in self.buckets:
            yield "encode", (key := np.zeros(1, np.uint8)), *padding(size)
            yield "place", key, np.zeros(3, np.int32)

    def execute(self, order: str, name: np.ndarray, *arrays: Any) -> None:
        key = name.tobytes()
        if order == "encode":
            self._kept.pop(key, None)
            while self._kept and sum(map(len, self._kept.values())) + len(arrays[0]) // PATCHES_A_TOKEN > KEPT_TOKENS:
                self._kept.popitem(last=False)
            self._kept[key], self.encoded = self.vision(*arrays), self.encoded + 1
        elif order == "place":
            self._kept.move_to_end(key)
            self._media = _placing(self.described.sharding)(self.media, self._kept[key], *arrays)
        else:
            self._kept.clear()

    def lower(self, size: int) -> list[jax.stages.Lowered]:
        """The programs for one bucket."""
        lowered: dict[Callable[..., Any], jax.stages.Lowered] = {}

        def run(step: Any, *arguments: Any) -> jax.ShapeDtypeStruct:
            if step not in lowered:
                lowered[step] = step.lower(*arguments)
            out = lowered[step].out_info
            return jax.ShapeDtypeStruct(out.shape, out.dtype, sharding=sharding(self.vision.mesh))

        run(
            _placing(self.described.sharding),
            self.described,
            self.vision(*padding(size), run=run),
            np.zeros(3, np.int32),
        )
        return list(lowered.values())


@functools.cache
def _placing(placed: jax.NamedSharding) -> Any:
    return jax.jit(_place, donate_argnums=0, out_shardings=placed)


def _place(media: Media, embeddings: Media, where: Int32[Array, " 3"]) -> Media:
    (first, start, length), row = jnp.unstack(where), lax.iota(jnp.int32, len(media))
    taken = embeddings.at[row - start + first].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(((row >= start) & (row < start + length))[:, None], taken, media)
