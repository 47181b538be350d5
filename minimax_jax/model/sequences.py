"""Complete sequences, as the differentiable path takes them: rows of one length, with padding wherever a mask says."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from convert.config.model import ModelConfig, VisionConfig
from minimax_jax.errors import InputError, check_token_ids, known
from minimax_jax.model.batch import Batch
from minimax_jax.model.sharding import AnyMesh, by_group, pad_to_groups

Media = Float[ArrayLike, "*batch length hidden"]
"""What `embed_media` gives for each row of tokens."""
Mask = Bool[ArrayLike, "batch length"]
"""True, or 1, at the tokens that are not padding."""
RoutedExperts = Int[ArrayLike, "batch length moe_layers chosen"]
"""The experts that each token is to use, or -1 to let it choose. The last token's may be left out."""


class Sequences(NamedTuple):
    tokens: Int[Array, "batch length"]
    mask: Bool[Array, "batch length"] | None = None
    media: Media | None = None
    routed_experts: Int[Array, "batch length moe_layers chosen"] | None = None

    @classmethod
    def checked(
        cls,
        config: ModelConfig,
        tokens: Int[ArrayLike, "batch length"],
        mask: Mask | None = None,
        media: Media | None = None,
        routed_experts: RoutedExperts | None = None,
    ) -> Self:
        if mask is not None:
            mask, shape = jnp.asarray(mask), jnp.shape(tokens := jnp.asarray(tokens))
            if mask.shape != shape or jnp.issubdtype(mask.dtype, jnp.floating):
                raise InputError(f"attention_mask must be bool{list(shape)}, not {mask.dtype}{list(mask.shape)}.")
            tokens = jnp.where(mask := mask != 0, tokens, 0)
        check_token_ids("tokens", tokens, ndim=2, vocab_size=config.vocab_size)
        tokens = jnp.asarray(tokens, jnp.int32)
        if media is not None:
            _check_media(config, media, tokens.shape)
        return cls(tokens, mask, media, None if routed_experts is None else _forced(config, routed_experts, tokens))

    def batch(self, config: ModelConfig, mesh: AnyMesh) -> Batch:
        """In the order of `to_front`, and shared out among the groups."""
        fields = (self.tokens, None, self.media, self.routed_experts)
        tokens, _, media, experts = jax.tree.map(lambda x: pad_to_groups(mesh, self.to_front(x)), fields)
        lengths = None if self.mask is None else pad_to_groups(mesh, self.mask.sum(1, dtype=jnp.int32))
        batch = with_media(config, by_group(mesh, Batch.whole)(tokens, lengths), media, tokens.shape)
        return replace(batch, routed_experts=None if experts is None else jax.lax.collapse(experts, 0, 2))

    def to_front(self, x: Shaped[ArrayLike, "batch length *rest"]) -> Shaped[Array, "batch length *rest"]:
        """With each row's padding moved to its end, where nothing attends to it."""
        return jnp.asarray(x) if self.mask is None else _take(x, jnp.argsort(~self.mask, axis=1, stable=True))

    def put_back(self, x: Shaped[Array, "tokens *rest"], padding: int = 0) -> Shaped[Array, "batch length *rest"]:
        """From a result for each token of `batch` to one for each of the caller's."""
        x = x[: self.tokens.size].reshape(*self.tokens.shape, *x.shape[1:])
        if self.mask is None:
            return x
        kept = self.mask.reshape(*self.mask.shape, *[1] * (x.ndim - 2))
        return jnp.where(kept, _take(x, jnp.maximum(jnp.cumsum(self.mask, axis=1) - 1, 0)), padding)


def with_media(config: ModelConfig, batch: Batch, media: Media | None, shape: tuple[int, ...]) -> Batch:
    """The batch of tokens that had this shape, in which the placeholders take their embeddings from `media`."""
    if media is None:
        return batch
    vision = _check_media(config, media, shape)
    placeholders = (batch.tokens == vision.image_token) | (batch.tokens == vision.video_token)
    return replace(batch, media=jnp.reshape(media, (len(placeholders), -1)), placeholders=placeholders)


def _check_media(config: ModelConfig, media: Media, shape: tuple[int, ...]) -> VisionConfig:
    if (vision := config.vision) is None:
        raise InputError(f"media is given, but this model takes only text. {config.no_vision}")
    if jnp.shape(media) != (expected := (*shape, config.hidden_size)):
        raise InputError(f"media must be {list(expected)}, with a row for each token, not {list(jnp.shape(media))}.")
    return vision


def _forced(config: ModelConfig, given: RoutedExperts, tokens: Array) -> Array:
    experts, (rows, length) = jnp.asarray(given), tokens.shape
    each = config.num_layers - len(config.dense_layers), config.experts_per_token
    if experts.shape not in [(rows, length, *each), (rows, length - 1, *each)] or experts.dtype.kind not in "iu":
        raise InputError(
            f"routed_experts must be integers {[rows, length, *each]}, or one token shorter, not "
            f"{experts.dtype}{list(experts.shape)}."
        )
    if (values := known(experts)) is not None and np.any(values >= config.num_experts):
        raise InputError(f"routed_experts has {values.max()}, but there are {config.num_experts}. Pad it with -1.")
    return jnp.pad(
        experts.astype(jnp.int32), [(0, 0), (0, length - experts.shape[1]), (0, 0), (0, 0)], constant_values=-1
    )


def _take(x: Shaped[ArrayLike, "batch length *rest"], order: Int[Array, "batch length"]) -> Array:
    return jax.vmap(lambda row, places: row[places])(jnp.asarray(x), order)
