"""The engine's device programs, as pure functions.

None has a branch or a loop of unknown length, since a GPU would have to ask the host which way to go. The host knows
what its requests ask for, so each optional stage of sampling is a program that it launches or leaves out.
But for `forward_step` and `score`, each is written for one group.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from convert.config.model import VisionConfig
from minimax_jax.config.sampling import MAX_LOGPROBS
from minimax_jax.engine import sampler
from minimax_jax.engine.sampler import Logits
from minimax_jax.engine.worker.packing import LATEST, PLACEHOLDER, Packed, Rows
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import LayerCaches, Uncommitted
from minimax_jax.model.sharding import by_group
from minimax_jax.model.stack import MiniMax, forward_with_aux, whole_logits
from pallas_kernels.attention.packing import Packing
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, copy_page
from pallas_kernels.dispatch import with_cpu_form

PageTable = Int[Array, "slots pages"]
Usable = Bool[Array, " vocab"]
"""The ids that may be sampled. It is an array because the programs are compiled before loading has found it."""
Index = Int[Array, ""]
Drafts = Int[Array, "rows width-1"]

REJECTED = -2
"""In place of a token that followed a wrong draft."""


class Latest(NamedTuple):
    """The token that each slot sampled last, so that its next step can start before the host has read it."""

    tokens: Int[Array, " slots"]
    positions: Int[Array, " slots"]
    drafts: Int[Array, "slots most"] | None = None
    """What a proposer expects to follow it. A negative number ends a draft."""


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
    drafting: Any = None
    """A proposer's cache."""


class Scores(NamedTuple):
    """The log-probability and rank of one token per row, and the likeliest tokens."""

    logprob: Float32[Array, " rows"]
    rank: Int[Array, " rows"]
    top_logprobs: Float32[Array, "rows top"]
    top_ids: Int[Array, "rows top"]


class Fed(NamedTuple):
    """What a step leaves for the programs of speculation."""

    tokens: Int[Array, " tokens"]
    aux: Float32[Array, "tokens layers*hidden"] | None


class Forwarded(NamedTuple):
    logits: Logits
    """Those that follow each row or, in verifying, each token."""
    hidden: Hidden
    rows: Packed
    """With their true contexts and lengths, so that the sampler finds them on the device."""
    drafts: Drafts | None = None
    """Those that were verified."""
    fed: Fed | None = None
    routed_experts: Int[Array, "tokens moe_layers chosen"] | None = None


def forward_step(
    model: MiniMax,
    caches: LayerCaches,
    page_table: PageTable,
    latest: Latest,
    tokens: Int[Array, " tokens"],
    packed: Packed,
    media: Float[Array, "most_tokens hidden"] | None = None,
    *,
    decode: bool,
    aux_layers: tuple[int, ...] = (),
    routed_experts: bool = False,
) -> tuple[LayerCaches, PageTable, Forwarded, dict[int, Uncommitted]]:
    """Feed a batch through the caches. The rows that have one token come first."""
    describe = by_group(model.mesh, functools.partial(_describe, model.config.vision, decode))
    batch, page_table, true_rows, tokens, drafts = describe(page_table, latest, tokens, packed, media)
    hidden, caches, found = forward_with_aux(model, batch, caches, aux_layers, routed_experts)
    last = hidden if batch.verifies else by_group(model.mesh, Batch.last_of)(batch, hidden)
    logits = whole_logits(model, last) if decode else _live_logits(model, last, batch.lengths)
    if latest.drafts is None:
        return caches, page_table, Forwarded(logits, hidden, packed, routed_experts=found.routed_experts), {}
    aux = None if found.hidden_states is None else lax.collapse(found.hidden_states, 1)
    uncommitted = {
        layer: each._replace(pool=None) for layer, each in enumerate(caches) if isinstance(each, Uncommitted)
    }
    caches = jax.tree.map(
        lambda each: getattr(each, "pool", each), caches, is_leaf=lambda x: isinstance(x, Uncommitted)
    )
    return caches, page_table, Forwarded(logits, hidden, true_rows, drafts, Fed(tokens, aux)), uncommitted


def _describe(
    vision: VisionConfig | None,
    decode: bool,
    page_table: PageTable,
    latest: Latest,
    tokens: Array,
    packed: Packed,
    media: Array | None,
) -> tuple[Batch, PageTable, Packed, Array, Drafts | None]:
    rows = Rows.unpack(packed)
    page_table = page_table.at[live_slots(rows, latest), (rows.room - 1) // PAGE_SIZE].set(rows.pages, mode="drop")
    placeholders = tokens == PLACEHOLDER
    if media is not None and vision:
        tokens = jnp.where(placeholders, vision.image_token, tokens)  # for a proposer to read
    tokens, rows, drafts = _fill_in(tokens, rows, latest, decode)
    packing = Packing(page_table[rows.slots], rows.starts, rows.lengths, rows.context)
    batch = Batch.build(tokens, packing, rows.sources, decode=decode, targets=rows.targets).mixed()
    batch = batch if media is None else replace(batch, media=media[: len(tokens)], placeholders=placeholders)
    return batch.ends_only(but=rows.scored > 0), page_table, rows.pack(), tokens, drafts


def _fill_in(tokens: Array, rows: Rows, latest: Latest, decode: bool) -> tuple[Array, Rows, Drafts | None]:
    """Add what only the devices know: the latest tokens and, with a proposer, their positions and their drafts."""
    count, width = len(rows.starts), len(tokens) // len(rows.starts) if decode else 1
    given = tokens[: count * width : width]
    firsts = jnp.where(given == LATEST, latest.tokens[rows.slots], given)
    tokens, drafts = tokens.at[: count * width : width].set(firsts), None
    if latest.drafts is None:
        return tokens, rows, None
    context = jnp.where(given == LATEST, latest.positions[rows.slots], rows.context)
    lengths = jnp.clip(rows.room - context, 0, rows.lengths)
    if width > 1:
        drafts = jnp.where(jnp.arange(1, width) < lengths[:, None], latest.drafts[rows.slots, : width - 1], -1)
        lengths = jnp.minimum(lengths, 1 + (drafts >= 0).sum(1))
        tokens = jnp.concatenate([firsts[:, None], drafts], axis=1).ravel()
    return tokens, rows._replace(context=context, lengths=lengths), drafts


def _few_or_all(model: MiniMax, last: Hidden, lengths: Int[Array, " rows"]) -> Logits:
    """A CPU pays for the head on rows that are padding, and with nothing to decode most of them are."""
    few = max(len(last) // 8, 1)
    if few == len(last) or model.mesh.size > 1:
        return whole_logits(model, last)
    padded = lambda: jnp.pad(whole_logits(model, last[:few]), ((0, len(last) - few), (0, 0)))  # noqa: E731
    return lax.cond(lengths[few:].any(), lambda: whole_logits(model, last), padded)


@with_cpu_form(_few_or_all)
def _live_logits(model: MiniMax, last: Hidden, lengths: Int[Array, " rows"]) -> Logits:
    return whole_logits(model, last)


def penalize(logits: Logits, packed: Packed, history: History, drafts: Drafts | None = None) -> Logits:
    rows, row = Rows.unpack(packed).by_token(len(logits)), jnp.arange(len(logits))[:, None]
    own, wanted = jax.tree.map(lambda table: table[rows.slots], history), rows.penalized[:, None] > 0
    short, generated = (rows.context + rows.lengths < rows.min_length)[:, None], own.generated
    if drafts is not None:
        # A row counts only if the drafts before it are right, and then they are part of its reply.
        earlier = wanted & (jnp.arange(1, drafts.shape[1] + 1) < rows.lengths[:, None])
        generated = generated.at[row, drafts.repeat(drafts.shape[1] + 1, axis=0)].add(earlier.astype(jnp.int32))
    logits = logits.at[row, own.biased].add(jnp.where(wanted, own.biases, 0), mode="drop")
    logits = logits.at[row, own.stops].add(jnp.where(wanted & short, -jnp.inf, 0), mode="drop")
    return sampler.penalize(logits, own.in_prompt, generated, rows.penalties)


def truncate(logits: Logits, packed: Packed, usable: Usable) -> Logits:
    return sampler.truncate(jnp.where(usable, logits, -jnp.inf), Rows.unpack(packed).by_token(len(logits)).options)


def sample(
    history: History, latest: Latest, logits: Logits, packed: Packed, usable: Usable, drafts: Drafts | None = None
) -> tuple[History, Latest, Int[Array, " rows"]]:
    """A draw depends on the sequence's key and position alone: not on its neighbours, a draft or a preemption."""
    rows = Rows.unpack(packed)
    each = rows.by_token(len(logits))
    keys = jax.random.wrap_key_data(jnp.stack([each.key_high, each.key_low], axis=1), impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(keys, each.context + each.lengths)
    tokens = last = sampler.draw(jnp.where(usable, logits, -jnp.inf), keys, each.options)
    fed = rows.lengths
    if drafts is not None:
        by_row = tokens.reshape(len(drafts), -1)
        fed = 1 + accept(by_row[:, :-1], drafts)
        last = jnp.take_along_axis(by_row, fed[:, None] - 1, axis=1)[:, 0]
        tokens = jnp.where(each.lengths <= fed.repeat(by_row.shape[1]), tokens, REJECTED)
    generated = history.generated.at[each.slots, tokens].add(each.penalized * each.emits * (tokens >= 0))
    slots = live_slots(rows, latest)
    latest = latest._replace(
        tokens=latest.tokens.at[slots].set(last, mode="drop"),
        positions=latest.positions.at[slots].set(rows.context + fed, mode="drop"),
    )
    return history._replace(generated=generated), latest, tokens


def accept(sampled: Drafts, drafts: Drafts) -> Int[Array, " rows"]:
    """The number of each row's first drafts that are what the target sampled in their place."""
    right = (sampled == drafts) & (drafts >= 0)
    return jnp.where(right, drafts.shape[1], jnp.arange(drafts.shape[1])).min(1)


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


def fork(caches: LayerCaches, drafting: Any, places: Int[Array, " 4"]) -> tuple[LayerCaches, Any]:
    """Copy one page to another, and one lightning state to another."""
    page, new_page, state, new_state = jnp.unstack(places)

    def copy(source: Index, target: Index, tree: Any) -> Any:
        return jax.tree.map(
            lambda each: (
                copy_page(each, page, new_page) if isinstance(each, KVPages) else each.at[target].set(each[source])
            ),
            tree,
            is_leaf=lambda each: isinstance(each, KVPages),
        )

    return copy(state, new_state, caches), copy(page, new_page, drafting)


def live_slots(rows: Rows, latest: Latest) -> Int[Array, " rows"]:
    """A write to a padding row's is dropped."""
    return jnp.where(rows.lengths > 0, rows.slots, len(latest.tokens))
