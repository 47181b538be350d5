"""Which token ids a model may produce, and which of them end a reply."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int


@dataclass(frozen=True)
class Vocabulary:
    size: int
    """The number of rows in the embedding and the LM head."""
    num_tokens: int
    """Ids from here on have a row but no token."""
    untrained_ids: tuple[int, ...] = ()
    """Added tokens whose embedding is all zeros, gaps in the tokenizer's ids, and the tokens that stand for images."""
    stop_token_ids: tuple[int, ...] = ()

    def contains(self, tokens: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return (tokens >= 0) & (tokens < self.size)

    def mask(self, logits: Float32[Array, "rows vocab"]) -> Float32[Array, "rows vocab"]:
        """Put minus infinity on the ids that must never be sampled."""
        return jnp.where(self.usable(), logits, -jnp.inf)

    def usable(self) -> Bool[Array, " vocab"]:
        return (jnp.arange(self.size) < self.num_tokens).at[jnp.array(self.untrained_ids, jnp.int32)].set(False)
