"""The engine's device programs, as pure functions.

None has a branch or a loop of unknown length, since a GPU would have to ask the host which way to go. The host knows
what its requests ask for, so each optional stage of sampling is a program that it launches or leaves out.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int

from minimax_jax.config.sampling import MAX_LOGPROBS
from minimax_jax.engine import sampler
from minimax_jax.engine.sampler import Logits
from minimax_jax.engine.worker.packing import LATEST, Packed, Rows
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import LayerCaches
from minimax_jax.model.stack import MiniMax, forward, whole_logits
from pallas_kernels.attention.packing import Packing
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, copy_page
from pallas_kernels.dispatch import with_cpu_form

PageTable = Int[Array, "slots pages"]
Latest = Int[Array, " slots"]
Usable = Bool[Array, " vocab"]
"""The ids that may be sampled. It is an array because the programs are compiled before loading has found it."""
Index = Int[Array, ""]


class History(NamedTuple):
    """The tokens that each slot's sequence has seen, and those that it biases. Only one with a penalty keeps them."""

    in_prompt: Bool[Array, "slots vocab"]
    generated: Int[Array, "slots vocab"]
    biased: Int[Array, "slots most"]
    biases: Float32[Array, "slots most"]
    stops: Int[Array, "slots most"]
    """Like `biased`, these are padded with an id past the vocabulary."""


class State(NamedTuple):
    """What stays on the device between steps. A program takes its part by donation and updates it in place."""

    caches: LayerCaches
    page_table: PageTable
    history: History
    latest: Latest
    """The token that each slot sampled last, so that its next step can start before the host has read it."""


class Scores(NamedTuple):
    """The log-probability and rank of one token per row, and the likeliest tokens."""

    logprob: Float32[Array, " rows"]
    rank: Int[Array, " rows"]
    top_logprobs: Float32[Array, "rows top"]
    top_ids: Int[Array, "rows top"]


class Forwarded(NamedTuple):
    logits: Logits
    """Those that follow each row."""
    hidden: Hidden
    rows: Packed
    """As they were sent, so that the sampler finds them on the device."""


def forward_step(
    model: MiniMax,
    caches: LayerCaches,
    page_table: PageTable,
    latest: Latest,
    tokens: Int[Array, " tokens"],
    packed: Packed,
    *,
    decode: bool,
) -> tuple[LayerCaches, PageTable, Forwarded]:
    """Feed a batch through the caches. The rows that have one token come first."""
    rows, count = Rows.unpack(packed), len(packed)
    page_table = page_table.at[_live_slots(rows, latest), rows.context // PAGE_SIZE].set(rows.pages, mode="drop")
    tokens = jnp.where(tokens == LATEST, jnp.pad(latest[rows.slots], (0, len(tokens) - count)), tokens)
    packing = Packing(page_table[rows.slots], rows.starts, rows.lengths, rows.context)
    batch = Batch.build(tokens, packing, rows.sources, decode=decode, targets=rows.targets).mixed()
    hidden, caches = forward(model, batch.ends_only(but=rows.scored > 0), caches)
    last = hidden[batch.last]
    logits = whole_logits(model, last) if decode else _live_logits(model, last, rows.lengths)
    return caches, page_table, Forwarded(logits, hidden, packed)


def _few_or_all(model: MiniMax, last: Hidden, lengths: Int[Array, " rows"]) -> Logits:
    """A CPU pays for the head on rows that are padding, and with nothing to decode most of them are."""
    few = max(len(last) // 8, 1)
    if few == len(last) or model.mesh.size > 1:
        return whole_logits(model, last)
    padded = lambda: jnp.pad(whole_logits(model, last[:few]), ((0, len(last) - few), (0, 0)))  # noqa: E731
    return lax.cond(lengths[few] > 0, lambda: whole_logits(model, last), padded)


@with_cpu_form(_few_or_all)
def _live_logits(model: MiniMax, last: Hidden, lengths: Int[Array, " rows"]) -> Logits:
    return whole_logits(model, last)


def penalize(logits: Logits, packed: Packed, history: History) -> Logits:
    rows, row = Rows.unpack(packed), jnp.arange(len(logits))[:, None]
    own, wanted = jax.tree.map(lambda table: table[rows.slots], history), rows.penalized[:, None] > 0
    short = (rows.context + rows.lengths < rows.min_length)[:, None]
    logits = logits.at[row, own.biased].add(jnp.where(wanted, own.biases, 0), mode="drop")
    logits = logits.at[row, own.stops].add(jnp.where(wanted & short, -jnp.inf, 0), mode="drop")
    return sampler.penalize(logits, own.in_prompt, own.generated, rows.penalties)


def truncate(logits: Logits, packed: Packed, usable: Usable) -> Logits:
    return sampler.truncate(jnp.where(usable, logits, -jnp.inf), Rows.unpack(packed).options)


def sample(
    history: History, latest: Latest, logits: Logits, packed: Packed, usable: Usable
) -> tuple[History, Latest, Int[Array, " rows"]]:
    """A draw depends on the sequence's key and position alone: not on its row, its neighbours or a preemption."""
    rows = Rows.unpack(packed)
    keys = jax.random.wrap_key_data(jnp.stack([rows.key_high, rows.key_low], axis=1), impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(keys, rows.context + rows.lengths)
    tokens = sampler.draw(jnp.where(usable, logits, -jnp.inf), keys, rows.options)
    generated = history.generated.at[rows.slots, tokens].add(rows.penalized * rows.emits)
    return history._replace(generated=generated), latest.at[_live_slots(rows, latest)].set(tokens, mode="drop"), tokens


def rate(logits: Logits, tokens: Int[Array, " rows"]) -> Scores:
    logprobs = jax.nn.log_softmax(logits)
    own = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)
    best = sampler.best_tokens(logprobs, min(MAX_LOGPROBS, logits.shape[1]))
    return Scores(own[:, 0], jnp.sum(logprobs > own, axis=1) + 1, *best)


def score(model: MiniMax, hidden: Hidden, targets: Int[Array, " tokens"]) -> tuple[Logits, Scores]:
    """The logits at positions inside a prompt, and how they rate the tokens that really follow."""
    logits = whole_logits(model, hidden)
    return logits, rate(logits, targets)


def replace_row(tables: PageTable | History, slot: Index, rows: Array | History) -> PageTable | History:
    return jax.tree.map(lambda table, row: table.at[slot].set(row), tables, rows)


def fork(caches: LayerCaches, places: Int[Array, " 4"]) -> LayerCaches:
    """Copy one page to another, and one lightning state to another."""
    page, new_page, state, new_state = jnp.unstack(places)
    return tuple(
        copy_page(each, page, new_page) if isinstance(each, KVPages) else each.at[new_state].set(each[state])
        for each in caches
    )


def _live_slots(rows: Rows, latest: Latest) -> Int[Array, " rows"]:
    """A write to a padding row's is dropped."""
    return jnp.where(rows.lengths > 0, rows.slots, len(latest))
