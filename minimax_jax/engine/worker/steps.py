"""The engine's device programs, as pure functions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int, UInt32

from minimax_jax.config.sampling import MAX_LOGPROBS
from minimax_jax.engine.sampler import Allowed, Logits, Options, Penalties, choose, penalize, restrict
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import LayerCaches
from minimax_jax.model.stack import MiniMax, forward, whole_logits
from minimax_jax.model.vocabulary import Vocabulary
from pallas_kernels.attention.packing import Packing

LATEST = -2


class History(NamedTuple):
    """The tokens that each slot's sequence has seen. Only sequences with a penalty keep theirs true."""

    in_prompt: Bool[Array, "slots vocab"]
    generated: Int[Array, "slots vocab"]


class State(NamedTuple):
    """What stays on the device between steps. Each step takes it by donation and updates it in place."""

    caches: LayerCaches
    history: History
    latest: Int[Array, " slots"]
    """The token that each slot sampled last, so that its next step can start before the host has read it."""
    allowed: Allowed
    """The tokens that may come next in each slot. Only the rows of constrained sequences mean anything."""


class Inputs(NamedTuple):
    tokens: Int[Array, " tokens"]
    """In decoding, `LATEST` stands for the row's latest token."""
    starts: Int[Array, " rows"]
    lengths: Int[Array, " rows"]
    context: Int[Array, " rows"]
    page_table: Int[Array, "rows pages"]
    slots: Int[Array, " rows"]
    sources: Int[Array, " rows"]
    targets: Int[Array, " rows"]
    """Where each lightning state comes from and goes to: the row's slot, or a snapshot."""
    keys: UInt32[Array, "rows 2"]
    options: Options
    penalties: Penalties
    penalized: Bool[Array, " rows"]
    """The rows that have a penalty and whose token will be kept."""
    constrained: Bool[Array, " rows"]
    scored: Bool[Array, " rows"]
    """The rows that need the hidden state of every token, and not only of the last."""
    wants_logprobs: Bool[Array, ""]


class Scores(NamedTuple):
    """The log-probability and rank of one token per row, and the likeliest tokens."""

    logprob: Float32[Array, " rows"]
    rank: Int[Array, " rows"]
    top_logprobs: Float32[Array, "rows top"]
    top_ids: Int[Array, "rows top"]


class Outputs(NamedTuple):
    tokens: Int[Array, " rows"]
    scores: Scores
    hidden: Hidden
    logits: Logits


def forward_step(
    model: MiniMax, caches: LayerCaches, latest: Int[Array, " slots"], inputs: Inputs, *, decode: bool
) -> tuple[LayerCaches, Logits, Hidden]:
    """Feed a batch through the caches. The logits are those that follow each row."""
    packing = Packing(inputs.page_table, inputs.starts, inputs.lengths, inputs.context)
    fed = jnp.where(inputs.tokens == LATEST, latest[inputs.slots], inputs.tokens) if decode else inputs.tokens
    batch = Batch.build(fed, packing, inputs.sources, decode=decode, targets=inputs.targets)
    hidden, caches = forward(model, batch.ends_only(but=inputs.scored), caches)
    return caches, whole_logits(model, hidden[batch.last]), hidden


def sample_step(
    state: State, raw: Logits, inputs: Inputs, vocabulary: Vocabulary
) -> tuple[State, Int[Array, " rows"], Scores]:
    """Choose each row's token. It knows nothing of the model, so one program serves prefill, decode and any depth."""
    history, slots = state.history, inputs.slots
    logits = lax.cond(
        inputs.penalized.any(),
        lambda: penalize(raw, history.in_prompt[slots], history.generated[slots], inputs.penalties),
        lambda: raw,
    )
    logits = lax.cond(
        inputs.constrained.any(),
        lambda: jnp.where(inputs.constrained[:, None], restrict(logits, state.allowed[slots]), logits),
        lambda: logits,
    )
    # A draw depends on the sequence's key and position alone: not on its row, its neighbours or a preemption.
    keys = jax.random.wrap_key_data(inputs.keys, impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(keys, inputs.context + inputs.lengths)
    tokens = choose(vocabulary.mask(logits), keys, inputs.options)
    history = history._replace(generated=history.generated.at[slots, tokens].add(inputs.penalized.astype(jnp.int32)))

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(_score, raw, tokens))
    scores = lax.cond(inputs.wants_logprobs, lambda: _score(raw, tokens), lambda: blank)
    latest = state.latest.at[jnp.where(inputs.lengths > 0, slots, len(state.latest))].set(tokens, mode="drop")
    return state._replace(history=history, latest=latest), tokens, scores


def score(model: MiniMax, hidden: Hidden, targets: Int[Array, " tokens"]) -> tuple[Logits, Scores]:
    """The logits at positions inside a prompt, and how they rate the tokens that really follow."""
    logits = whole_logits(model, hidden)
    return logits, _score(logits, targets)


def remember(history: History, slot: Int[Array, ""], seen: History) -> History:
    """Replace one slot's history."""
    return jax.tree.map(lambda table, row: table.at[slot].set(row), history, seen)


def _score(logits: Logits, tokens: Int[Array, " rows"]) -> Scores:
    logprobs = jax.nn.log_softmax(logits)
    own = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)
    return Scores(
        own[:, 0], jnp.sum(logprobs > own, axis=1) + 1, *lax.top_k(logprobs, min(MAX_LOGPROBS, logits.shape[1]))
    )
