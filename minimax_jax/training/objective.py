"""The loss, in memory that is linear in length: each layer is recomputed, and the logits exist a chunk at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float32, Int

from minimax_jax.errors import InputError, check_token_ids
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.layers.block import Block
from minimax_jax.model.sharding import BY_GROUP, ways
from minimax_jax.model.stack import Media, MiniMax, run_layers, unembed, whole_batch

CHUNK = 128

Scalar = Float32[Array, ""]

_run_block = jax.jit(jax.checkpoint(Block.with_imbalance))


class Losses(NamedTuple):
    total: Scalar
    """The cross-entropy, summed over the tokens that count."""
    tokens: Scalar
    imbalance: Scalar
    """The load-balancing loss: the mean of `MoE.imbalance` over the layers that route, and over the groups."""


def loss(
    model: MiniMax,
    tokens: Int[ArrayLike, "batch length"],
    mask: Bool[ArrayLike, "batch length"] | None = None,
    media: Media | None = None,
) -> Scalar:
    """The mean cross-entropy of each token after those before it in its row. It is differentiable.

    Only the tokens at which `mask` is true count, so it is also the way to leave out padding on the right.
    """
    check_token_ids("tokens", tokens, ndim=2, vocab_size=model.config.vocab_size)
    tokens = jnp.asarray(tokens, jnp.int32)
    mask = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask)
    if mask.shape != tokens.shape or mask.dtype != bool:
        raise InputError(f"mask must be bool{list(tokens.shape)}, as tokens is, not {mask.dtype}{list(mask.shape)}.")
    batch = whole_batch(model, tokens, media)
    found = losses(model, batch, jnp.pad(mask.ravel(), (0, len(batch.tokens) - mask.size)))
    # Under jit a bad id cannot raise, so it spoils the result visibly.
    return jnp.where(model.vocabulary.contains(tokens).all(), found.total / jnp.maximum(found.tokens, 1), jnp.nan)


@jax.jit
def losses(model: MiniMax, batch: Batch, learned: Bool[Array, " tokens"]) -> Losses:
    hidden, imbalance = model._per_device(_run_layers, (BY_GROUP,), BY_GROUP)(batch)
    targets, counted = jnp.roll(batch.tokens, -1), jnp.roll(learned & (batch.positions > 0), -1)
    counts = counted.reshape(len(imbalance), -1).sum(1, dtype=jnp.float32)
    imbalance = (imbalance * counts).sum() / jnp.maximum(counts.sum(), 1)
    return Losses(_cross_entropy(model, hidden, targets, counted), counts.sum(), imbalance)


def _run_layers(model: MiniMax, batch: Batch) -> tuple[Hidden, Float32[Array, " 1"]]:
    imbalances = []

    def run_block(block: Block, x: Hidden, batch: Batch, _: None, *mixer_args: Array) -> tuple[Hidden, None]:
        x, imbalance = _run_block(block, x, batch, *mixer_args)
        imbalances.extend([] if imbalance is None else [imbalance])
        return x, None

    hidden, _ = run_layers(model, batch, None, run_block)
    return hidden, sum(imbalances, jnp.zeros(1, jnp.float32)) / max(len(imbalances), 1)


def _cross_entropy(
    model: MiniMax, hidden: Hidden, targets: Int[Array, " tokens"], counted: Bool[Array, " tokens"]
) -> Scalar:
    """The tokens that count are moved to the front, so the chunks after them cost nothing."""
    size, order = min(CHUNK * ways(model.mesh, "batch"), len(hidden)), jnp.argsort(~counted, stable=True)

    def in_chunks(x: Array) -> Array:
        return jnp.pad(x[order], [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    def total(hidden: Hidden, targets: Array, counted: Array) -> Scalar:
        logits = unembed(model, hidden)
        # Unlike a gather, this sum needs no device to see another's logits.
        own = jnp.where(jnp.arange(logits.shape[1]) == targets[:, None], logits, 0).sum(-1)
        return jnp.where(counted, jax.nn.logsumexp(logits, axis=-1) - own, 0).sum()

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(columns: tuple[Array, Array, Array]) -> Scalar:
        return lax.cond(columns[2].any(), total, lambda *_: jnp.float32(0), *columns)

    return lax.map(chunk, (in_chunks(hidden), in_chunks(targets), in_chunks(counted))).sum()
