"""The whole model, and the boundary between global arrays and each device's slices."""

import functools
import numbers
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float32, Int

from minimax_jax.errors import InputError
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import CACHE_SPECS, UNCOMMITTED_SPECS, LayerCache, LayerCaches
from minimax_jax.model.layers.block import Block
from minimax_jax.model.layers.lightning import decay_slopes
from minimax_jax.model.layers.linear import Embedding
from minimax_jax.model.layers.norm import RMSNorm
from minimax_jax.model.meshes import on_own_mesh
from minimax_jax.model.origin import Origin
from minimax_jax.model.sequences import Mask, Media, RoutedExperts, Sequences
from minimax_jax.model.sharding import BY_GROUP, pad_to_groups, partition, sharding
from minimax_jax.model.vision import Vision
from minimax_jax.model.vocabulary import Vocabulary
from minimax_jax.model.weights import CAPTURES, Blueprint, per_device

Caches = TypeVar("Caches", LayerCaches, None)


class Aux(NamedTuple):
    """What the layers found on the way. Each is None unless it was asked for and some layer has it."""

    hidden_states: Float32[Array, "*tokens layers hidden"] | None
    """The residual after each of the chosen numbers of layers, so 0 is the embeddings."""
    routed_experts: Int[Array, "*tokens moe_layers chosen"] | None
    blocks: Int[Array, "*tokens sparse_layers kv_heads top_blocks"] | None


@jax.jit
def _run_block(block: Block, *arguments: Any) -> tuple[Hidden, LayerCache | None]:
    """Layers of one kind have one pytree structure, so each kind is traced once however deep the model is.

    XLA must inline them early, as it does by default: across a call that it keeps, it copies the caches.
    """
    return block(*arguments)


_run_with_choices = jax.jit(Block.with_choices)


class MiniMax(nnx.Module):
    """A MiniMax language model, sharded over `mesh`. It is a pytree: pass it to jitted functions as an argument."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.config = config = blueprint.config
        self.mesh = blueprint.mesh
        self.dtype = blueprint.dtype
        self.kernels = blueprint.kernels
        self.vocabulary = Vocabulary(config.vocab_size, num_tokens=config.vocab_size)
        self.origin = Origin()

        self.embed_tokens = Embedding(blueprint / "embed_tokens")
        self.layers = nnx.List(Block(blueprint / f"layers.{i}", i) for i in range(config.num_layers))
        self.norm = RMSNorm(blueprint / "norm")
        self.lm_head = Embedding(blueprint / "lm_head") if "lm_head.weight" in blueprint else None
        self.vision = Vision(blueprint / "vision", config.vision) if config.vision else None

    @on_own_mesh
    def __call__(
        self,
        tokens: Int[ArrayLike, "batch length"],
        media: Media | None = None,
        *,
        attention_mask: Mask | None = None,
        routed_experts: RoutedExperts | None = None,
    ) -> Float32[Array, "batch length vocab"]:
        """The logits at every position, with no cache, and zeros at padding. This is the differentiable path."""
        sequences = Sequences.checked(self.config, tokens, attention_mask, media, routed_experts)
        if not hasattr(self, CAPTURES):
            return _all_logits(self, sequences)
        logits, found = _with_aux(self, sequences, tuple(range(len(self.layers) + 1)))
        for name, value in found._asdict().items():
            if value is not None:
                self.sow(nnx.Intermediate, name, value)
        return logits

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        """The tokens that end a reply, according to the checkpoint's generation settings and tokenizer."""
        return self.vocabulary.stop_token_ids

    def _per_device(
        self, function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any
    ) -> Callable[..., Any]:
        return per_device(self, self.mesh, function, in_specs, out_specs)


@on_own_mesh
def intermediates(
    model: MiniMax,
    tokens: Int[ArrayLike, "batch length"],
    layers: Iterable[int] = (),
    *,
    attention_mask: Mask | None = None,
    media: Media | None = None,
    routed_experts: RoutedExperts | None = None,
) -> tuple[Float32[Array, "batch length vocab"], Aux]:
    """The logits, with the hidden states after these numbers of layers, and each token's experts and blocks.

    Padding has zeros, and -1 for its choices. Under `jit`, `layers` must be static, and what is not used costs nothing.
    """
    for layer in (layers := tuple(layers)):
        if not isinstance(layer, numbers.Integral) or not 0 <= layer <= len(model.layers):
            raise InputError(f"layers must be whole numbers from 0 to {len(model.layers)}, not {layer!r}.")
    return _with_aux(model, Sequences.checked(model.config, tokens, attention_mask, media, routed_experts), layers)


def forward(model: MiniMax, batch: Batch, caches: Caches) -> tuple[Hidden, Caches]:
    """Run the layers and the final norm over a batch, reading and extending the caches if there are any.

    The outputs of tokens that the batch does not want mean nothing.
    """
    return forward_with_aux(model, batch, caches, ())[:2]


def forward_with_aux(
    model: MiniMax, batch: Batch, caches: Any, aux_layers: tuple[int, ...], choices: bool = False
) -> tuple[Hidden, Any, Aux]:
    """Also the residual after each of these numbers of layers, and with `choices` the experts and blocks.

    If the batch verifies, each lightning layer's cache comes back `Uncommitted`.
    """

    def local(model: MiniMax, batch: Batch, caches: Any) -> tuple[Hidden, Any, Aux]:
        residuals, chosen = list[Hidden](), list[Any]()

        def run_block(block: Block, x: Hidden, *rest: Any) -> tuple[Hidden, LayerCache | None]:
            after, cache, *own = (_run_with_choices if choices else _run_block)(block, x, *rest)
            residuals.extend([after] if residuals else [x, after])
            chosen.append(own or [None, None])
            return after, cache

        def stacked(arrays: Iterable[Array | None]) -> Array | None:
            found = [each for each in arrays if each is not None]
            return jnp.stack(found, axis=1) if found else None

        in_full = choices or len(model.layers) in aux_layers
        results = run_layers(model, batch.in_full() if in_full else batch, caches, run_block)
        return *results, Aux(stacked(residuals[each] for each in aux_layers), *map(stacked, zip(*chosen, strict=True)))

    aux: Any = Aux._make([BY_GROUP, BY_GROUP, partition(("batch", None, "kv_heads"))])
    specs = cache_specs(model, caches)
    kinds = CACHE_SPECS | {"lightning": UNCOMMITTED_SPECS}
    after = tuple(kinds[mixer] for mixer in model.config.mixers[: len(specs)]) if batch.verifies else specs
    return model._per_device(local, (BY_GROUP, specs), (BY_GROUP, after, aux))(batch, caches)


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
        if (forced := batch.routed_experts) is not None:
            dense = sum(each <= index for each in model.config.dense_layers)
            view = replace(
                view, routed_experts=None if index in model.config.dense_layers else forced[:, index - dense]
            )
        x, cache = run_block(block, x, view, caches and caches[index], *mixer_args)
        updated.append(cache)
    return model.norm(x), caches and tuple(updated)


def cache_specs(model: MiniMax, caches: LayerCaches | None) -> Any:
    return caches and tuple(CACHE_SPECS[mixer] for mixer in model.config.mixers[: len(caches)])


@jax.named_scope("lm_head")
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
def _all_logits(model: MiniMax, sequences: Sequences) -> Float32[Array, "batch length vocab"]:
    return _logits(model, sequences, forward(model, sequences.batch(model.config, model.mesh), None)[0])


@functools.partial(jax.jit, static_argnums=2)
def _with_aux(model: MiniMax, sequences: Sequences, layers: tuple[int, ...]) -> tuple[Array, Aux]:
    hidden, _, found = forward_with_aux(model, sequences.batch(model.config, model.mesh), None, layers, choices=True)
    restored = (None if x is None else sequences.put_back(x, pad) for x, pad in zip(found, (0, -1, -1), strict=True))
    return _logits(model, sequences, hidden), Aux._make(restored)


def _logits(model: MiniMax, sequences: Sequences, hidden: Hidden) -> Float32[Array, "batch length vocab"]:
    logits = unembed(model, jax.lax.collapse(sequences.put_back(hidden), 0, 2)).reshape(*sequences.tokens.shape, -1)
    # Under jit a bad id cannot raise, so it spoils its row visibly.
    return jnp.where(model.vocabulary.contains(sequences.tokens).all(axis=1)[:, None, None], logits, jnp.nan)
