"""The whole model, and the boundary between global arrays and each device's slices."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Float32, Int

from convert.config.model import VisionConfig
from minimax_jax.errors import InputError, check_token_ids
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import CACHE_SPECS, UNCOMMITTED_SPECS, LayerCache, LayerCaches
from minimax_jax.model.layers.block import Block
from minimax_jax.model.layers.lightning import decay_slopes
from minimax_jax.model.layers.linear import Embedding
from minimax_jax.model.layers.norm import RMSNorm
from minimax_jax.model.sharding import BY_GROUP, by_group, pad_to_groups, partition, sharding
from minimax_jax.model.vision import Vision
from minimax_jax.model.vocabulary import Vocabulary
from minimax_jax.model.weights import Blueprint, per_device

Caches = TypeVar("Caches", LayerCaches, None)
Media = Float[ArrayLike, "*batch length hidden"]
"""What `embed_media` gives for each row of tokens."""


@jax.jit
def _run_block(block: Block, *arguments: Any) -> tuple[Hidden, LayerCache | None]:
    """Layers of one kind have one pytree structure, so each kind is traced once however deep the model is.

    XLA must inline them early, as it does by default: across a call that it keeps, it copies the caches.
    """
    return block(*arguments)


class MiniMax(nnx.Module):
    """A MiniMax language model, sharded over `mesh`. It is a pytree: pass it to jitted functions as an argument."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.config = config = blueprint.config
        self.mesh = blueprint.mesh
        self.dtype = blueprint.dtype
        self.kernels = blueprint.kernels
        self.vocabulary = Vocabulary(config.vocab_size, num_tokens=config.vocab_size)

        self.embed_tokens = Embedding(blueprint / "embed_tokens")
        self.layers = nnx.List(Block(blueprint / f"layers.{i}", i) for i in range(config.num_layers))
        self.norm = RMSNorm(blueprint / "norm")
        self.lm_head = Embedding(blueprint / "lm_head") if "lm_head.weight" in blueprint else None
        self.vision = Vision(blueprint / "vision", config.vision) if config.vision else None

    def __call__(
        self, tokens: Int[ArrayLike, "batch length"], media: Media | None = None
    ) -> Float32[Array, "batch length vocab"]:
        """The logits at every position, with no cache. This is the differentiable path."""
        check_token_ids("tokens", tokens, ndim=2, vocab_size=self.config.vocab_size)
        return _all_logits(self, jnp.asarray(tokens, jnp.int32), media)

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        """The tokens that end a reply, according to the checkpoint's generation settings and tokenizer."""
        return self.vocabulary.stop_token_ids

    def _per_device(
        self, function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any
    ) -> Callable[..., Any]:
        return per_device(self, self.mesh, function, in_specs, out_specs)


def whole_batch(model: MiniMax, tokens: Int[Array, "batch length"], media: Media | None = None) -> Batch:
    """Complete sequences, shared out among the groups. Copies of the last one follow them, if they do not divide."""
    if media is not None:
        _check_media(model, media, tokens.shape)
        media = pad_to_groups(model.mesh, media)
    tokens = pad_to_groups(model.mesh, tokens)
    return with_media(model, by_group(model.mesh, Batch.whole)(tokens), media, tokens.shape)


def with_media(model: MiniMax, batch: Batch, media: Media | None, shape: tuple[int, ...]) -> Batch:
    """The batch of tokens that had this shape, in which the placeholders take their embeddings from `media`."""
    if media is None:
        return batch
    vision = _check_media(model, media, shape)
    placeholders = (batch.tokens == vision.image_token) | (batch.tokens == vision.video_token)
    return replace(batch, media=jnp.reshape(media, (len(placeholders), -1)), placeholders=placeholders)


def _check_media(model: MiniMax, media: Media, shape: tuple[int, ...]) -> VisionConfig:
    if (vision := model.config.vision) is None:
        raise InputError(f"media is given, but this model takes only text. {model.config.no_vision}")
    if jnp.shape(media) != (expected := (*shape, model.config.hidden_size)):
        raise InputError(f"media must be {list(expected)}, with a row for each token, not {list(jnp.shape(media))}.")
    return vision


def forward(model: MiniMax, batch: Batch, caches: Caches) -> tuple[Hidden, Caches]:
    """Run the layers and the final norm over a batch, reading and extending the caches if there are any.

    The outputs of tokens that the batch does not want mean nothing.
    """
    return forward_with_aux(model, batch, caches, ())[:2]


def forward_with_aux(
    model: MiniMax, batch: Batch, caches: Any, aux_layers: tuple[int, ...]
) -> tuple[Hidden, Any, Float32[Array, "tokens layers*hidden"] | None]:
    """Also the residual after each of these numbers of layers, side by side, for every token.

    If the batch verifies, each lightning layer's cache comes back `Uncommitted`.
    """

    def local(model: MiniMax, batch: Batch, caches: Any) -> tuple[Hidden, Any, Array | None]:
        residuals: list[Hidden] = []

        def run_block(block: Block, x: Hidden, *rest: Any) -> tuple[Hidden, LayerCache | None]:
            after, cache = _run_block(block, x, *rest)
            residuals.extend([after] if residuals else [x, after])
            return after, cache

        results = run_layers(model, batch.in_full() if len(model.layers) in aux_layers else batch, caches, run_block)
        return *results, jnp.concatenate([residuals[each] for each in aux_layers], axis=1) if aux_layers else None

    specs = cache_specs(model, caches)
    kinds = CACHE_SPECS | {"lightning": UNCOMMITTED_SPECS}
    after = tuple(kinds[mixer] for mixer in model.config.mixers[: len(specs)]) if batch.verifies else specs
    return model._per_device(local, (BY_GROUP, specs), (BY_GROUP, after, BY_GROUP))(batch, caches)


def run_layers(
    model: MiniMax, batch: Batch, caches: LayerCaches | None, run_block: Callable[..., Any] = _run_block
) -> tuple[Hidden, LayerCaches | None]:
    """Inside `shard_map`: one device's part of `forward`. A caller that watches the layers brings its `run_block`."""
    x, updated, in_full = model.embed_tokens.lookup(batch.tokens), [], batch.in_full()
    if batch.media is not None and batch.placeholders is not None:
        x = jnp.where(batch.placeholders[:, None], batch.media, x)
    for index, block in enumerate(model.layers):
        mixer_args = (
            [jnp.asarray(decay_slopes(model.config, index))] if model.config.mixers[index] == "lightning" else []
        )
        # A layer's cache needs the output of the layer before for every token, so only the last can leave any out.
        view = batch if index == len(model.layers) - 1 else in_full
        x, cache = run_block(block, x, view, caches and caches[index], *mixer_args)
        updated.append(cache)
    return model.norm(x), caches and tuple(updated)


def cache_specs(model: MiniMax, caches: LayerCaches | None) -> Any:
    return caches and tuple(CACHE_SPECS[mixer] for mixer in model.config.mixers[: len(caches)])


def unembed(model: MiniMax, hidden: Hidden) -> Float32[Array, "tokens vocab"]:
    """The logits of final hidden states, split over devices by token id."""

    def local(model: MiniMax, hidden: Hidden) -> Array:
        return (model.embed_tokens if model.lm_head is None else model.lm_head)(hidden)

    logits = model._per_device(local, (BY_GROUP,), partition(("batch", "vocab")))
    return logits(pad_to_groups(model.mesh, hidden))[: len(hidden)]


def whole_logits(model: MiniMax, hidden: Hidden) -> Float32[Array, "tokens vocab"]:
    """The same, gathered once onto every device of their group, so that sampling needs no further collective."""
    logits = unembed(model, pad_to_groups(model.mesh, hidden))
    return jax.lax.with_sharding_constraint(logits, sharding(model.mesh, ("batch",)))[: len(hidden)]


@jax.jit
def _all_logits(
    model: MiniMax, tokens: Int[Array, "batch length"], media: Media | None
) -> Float32[Array, "batch length vocab"]:
    hidden, _ = forward(model, whole_batch(model, tokens, media), None)
    # Under jit a bad id cannot raise, so it spoils its row visibly.
    valid = model.vocabulary.contains(tokens).all(axis=1)
    logits = unembed(model, hidden)[: tokens.size].reshape(*tokens.shape, -1)
    return jnp.where(valid[:, None, None], logits, jnp.nan)
