"""Log-probabilities and the loss, in memory that is linear in length: the logits exist a chunk at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float32, Int

from minimax_jax.errors import InputError
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.layers.block import Block
from minimax_jax.model.meshes import on_own_mesh
from minimax_jax.model.sequences import Mask, Media, RoutedExperts, Sequences
from minimax_jax.model.sharding import BY_GROUP, ways
from minimax_jax.model.stack import MiniMax, run_layers, unembed

CHUNK = 128

Scalar = Float32[Array, ""]

_RUN_BLOCK = {True: jax.jit(jax.checkpoint(Block.with_imbalance)), False: jax.jit(Block.with_imbalance)}
"""By whether the backward pass recomputes it."""


class Losses(NamedTuple):
    total: Scalar
    """The cross-entropy, summed over the tokens that count."""
    tokens: Scalar
    imbalance: Scalar
    """The load-balancing loss: the mean of `MoE.imbalance` over the layers that route, and over the groups."""


# Neither has keyword-only arguments, which `nnx.grad` refuses.
@on_own_mesh
def token_logprobs(
    model: MiniMax,
    tokens: Int[ArrayLike, "batch length"],
    attention_mask: Mask | None = None,
    routed_experts: RoutedExperts | None = None,
    media: Media | None = None,
    recompute: bool = True,
) -> Float32[Array, "batch length-1"]:
    """The log-probability of each token but the first, after those before it in its row. It is differentiable.

    Padding gets 0, as does the first token after it. Without `recompute`, gradients are faster and take more memory.
    """
    sequences = Sequences.checked(model.config, tokens, attention_mask, media, routed_experts)
    return _token_logprobs(model, sequences, jnp.ones(sequences.tokens.shape, bool), recompute)[0][:, 1:]


@on_own_mesh
def loss(
    model: MiniMax,
    tokens: Int[ArrayLike, "batch length"],
    mask: Bool[ArrayLike, "batch length"] | None = None,
    media: Media | None = None,
    attention_mask: Mask | None = None,
    recompute: bool = True,
) -> Scalar:
    """The mean cross-entropy of each token after those before it in its row. It is differentiable.

    Only the tokens at which `mask` is true count, so it is also a way to leave out padding on the right.
    """
    shape = (sequences := Sequences.checked(model.config, tokens, attention_mask, media)).tokens.shape
    mask = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask)
    if mask.shape != shape or mask.dtype != bool:
        raise InputError(f"mask must be bool{list(shape)}, as tokens is, not {mask.dtype}{list(mask.shape)}.")
    logprobs, count = _token_logprobs(model, sequences, mask, recompute)
    return -logprobs.sum() / jnp.maximum(count, 1)


@functools.partial(jax.jit, static_argnames="recompute")
def _token_logprobs(
    model: MiniMax, sequences: Sequences, learned: Bool[Array, "batch length"], recompute: bool
) -> tuple[Float32[Array, "batch length"], Scalar]:
    batch = sequences.batch(model.config, model.mesh)
    learned = jnp.pad(sequences.to_front(learned).ravel(), (0, len(batch.tokens) - learned.size))
    logprobs, counted, _ = _score(model, batch, learned, recompute)
    # Under jit a bad id cannot raise, so it spoils its row visibly.
    valid = model.vocabulary.contains(sequences.tokens).all(axis=1, keepdims=True)
    return jnp.where(valid, sequences.put_back(jnp.roll(logprobs, 1)), jnp.nan), counted.sum(dtype=jnp.float32)


@functools.partial(jax.jit, static_argnames="recompute")
def losses(model: MiniMax, batch: Batch, learned: Bool[Array, " tokens"], recompute: bool = True) -> Losses:
    logprobs, counted, imbalance = _score(model, batch, learned, recompute)
    counts = counted.reshape(len(imbalance), -1).sum(1, dtype=jnp.float32)
    return Losses(-logprobs.sum(), counts.sum(), (imbalance * counts).sum() / jnp.maximum(counts.sum(), 1))


def _score(
    model: MiniMax, batch: Batch, learned: Bool[Array, " tokens"], recompute: bool
) -> tuple[Float32[Array, " tokens"], Bool[Array, " tokens"], Float32[Array, " groups"]]:
    """At each token, the log-probability of the next and whether that counts. And each group's imbalance."""

    def local(model: MiniMax, batch: Batch) -> tuple[Hidden, Array]:
        imbalances = []

        def run_block(block: Block, x: Hidden, batch: Batch, _: None, *mixer_args: Array) -> tuple[Hidden, None]:
            x, imbalance = _RUN_BLOCK[recompute](block, x, batch, *mixer_args)
            imbalances.extend([] if imbalance is None else [imbalance])
            return x, None

        hidden, _ = run_layers(model, batch, None, run_block)
        return hidden, sum(imbalances, jnp.zeros(1, jnp.float32)) / max(len(imbalances), 1)

    hidden, imbalance = model._per_device(local, (BY_GROUP,), BY_GROUP)(batch)
    targets, counted = jnp.roll(batch.tokens, -1), jnp.roll(learned & (batch.positions > 0), -1)
    return _in_chunks(model, hidden, targets, counted, recompute), counted, imbalance


def _in_chunks(
    model: MiniMax, hidden: Hidden, targets: Int[Array, " tokens"], counted: Bool[Array, " tokens"], recompute: bool
) -> Float32[Array, " tokens"]:
    """The tokens that count are moved to the front, so the chunks after them cost nothing. The others get 0."""
    size, order = min(CHUNK * ways(model.mesh, "batch"), len(hidden)), jnp.argsort(~counted, stable=True)

    def cut(x: Array) -> Array:
        return jnp.pad(x[order], [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    def logprobs(hidden: Hidden, targets: Array, counted: Array) -> Array:
        logits = unembed(model, hidden)
        # Unlike a gather, this sum needs no device to see another's logits.
        own = jnp.where(jnp.arange(logits.shape[1]) == targets[:, None], logits, 0).sum(-1)
        return jnp.where(counted, own - jax.nn.logsumexp(logits, axis=-1), 0)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(columns: tuple[Array, Array, Array]) -> Array:
        return lax.cond(columns[2].any(), logprobs, lambda *_: jnp.zeros(size, jnp.float32), *columns)

    found = lax.map(chunk, (cut(hidden), cut(targets), cut(counted))).ravel()
    return jnp.zeros(len(hidden), jnp.float32).at[order].set(found[: len(hidden)], unique_indices=True)
