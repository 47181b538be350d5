"""Runs chunks on the devices, and owns the state that stays there. With several hosts, each has a runner.

Nothing here waits for a device. Each public method gives orders, which every host's `_execute` carries out.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float32, Int

from minimax_jax.config.sampling import MOST_BIASED, SamplingParams
from minimax_jax.distributed import Hosts
from minimax_jax.engine.sampler import Logits
from minimax_jax.engine.sequence import Chunk, Fork, Sequence
from minimax_jax.engine.sizing import Capacity
from minimax_jax.engine.speculation.proposer import Drafts, Proposer
from minimax_jax.engine.worker import steps
from minimax_jax.engine.worker.buckets import Bucket, smallest_bucket
from minimax_jax.engine.worker.packing import among_groups, has_penalty, locate, pack, settings
from minimax_jax.engine.worker.programs import SCORED_ROWS, Programs
from minimax_jax.model.batch import Hidden
from minimax_jax.model.cache import allocate, reserve
from minimax_jax.model.stack import MiniMax
from minimax_jax.progress import progress_bar

_PENALIZE, _TRUNCATE, _RATE, _SCORE = 1, 2, 4, 8


class Outputs(NamedTuple):
    tokens: Int[Array, " rows*width"]
    scores: steps.Scores | None
    hidden: Hidden
    logits: Logits
    drafts: Drafts | None = None
    """For the next step."""
    routed_experts: Int[Array, "tokens moe_layers chosen"] | None = None


class Runner:
    def __init__(self, model: MiniMax, capacity: Capacity, hosts: Hosts, proposer: Proposer | None = None) -> None:
        self.hosts, self.programs = hosts, Programs(model, capacity, proposer)
        self.buckets, self.groups = self.programs.buckets, self.programs.groups
        self.bucket = self.buckets[0]
        """That of the last step."""
        self.state: steps.State = self._new_state()
        self._usable = self.programs.usable()
        self._forwarded: Any = None
        self._uncommitted: Any = None
        self._settings: dict[tuple[int, int], bytes] = {}
        self._stages: dict[tuple[int, int], int] = {}
        """By group and slot, as the settings are: the optional stages of sampling that its sequence needs."""

    def forward(self, chunks: list[Chunk], *, decode: bool) -> None:
        """Feed each group's chunks, end to end, in the smallest bucket that all fit. `sample` must follow."""
        width, parts = 1, among_groups(chunks, self.groups)
        for sequence, start, *_, drafts in chunks:
            width = max(width, 1 + drafts)
            if start == sequence.reused:
                self._admit(sequence)
        if (encoder := self.programs.encoder) and not decode:
            self._carry_out(encoder.orders(parts))
        tokens, rows = max(sum(each.end - each.start for each in own) for own in parts), max(map(len, parts))
        self._forward(chunks, smallest_bucket(self.buckets, tokens, rows, decode=decode, width=width))

    def sample(self, chunks: list[Chunk], slots: list[int], draft_length: int = 0) -> Outputs:
        """Choose the tokens that follow. `slots` are those that the sequences had when their chunks were fed."""
        stages, allowed, width = 0, list[np.ndarray](), self.bucket.width
        for (chunk, row, _), slot in zip(locate(chunks, self.bucket), slots, strict=True):
            sequence = chunk.sequence
            stages |= self._stages[sequence.group, slot] * chunk.emits
            if self.groups > 1 and sequence.unscored(chunk.end):
                stages |= _SCORE
            if chunk.emits and sequence.constraint:
                allowed = allowed or [self._all_allowed()]
                for place, mask in enumerate(sequence.allowed(chunk.drafts)):
                    allowed[0][row * width + place] = mask
        return self._lead("sample", np.array([stages, draft_length], np.int32), *allowed)

    def fork(self, fork: Fork, group: int) -> None:
        places = np.zeros((self.groups, len(fork)), np.int32)  # A copy of a place to itself changes nothing.
        places[group] = fork
        self._lead("fork", places.ravel())

    def score(
        self, hidden: Float32[np.ndarray, "tokens hidden"], targets: Int[np.ndarray, " tokens"]
    ) -> Iterator[tuple[Logits, steps.Scores, int]]:
        """The logits and scores of prompt positions, block by block, each with its number of real rows."""
        for start in range(0, len(hidden), SCORED_ROWS):
            count = min(SCORED_ROWS, len(hidden) - start)
            rows = np.minimum(start + np.arange(SCORED_ROWS), len(hidden) - 1)
            logits, scores = self._lead("score", hidden[rows], targets[rows].astype(np.int32))
            yield logits, scores, count

    def warm_up(self) -> None:
        """Compile every program, by running it on padding, which changes no sequence's state."""
        stages = _PENALIZE | _TRUNCATE | _RATE | _SCORE * (self.groups > 1)
        with progress_bar("Warming up", len(self.buckets)) as report:
            for done, bucket in enumerate(self.buckets, start=1):
                self._forward([], bucket)
                for length in self.programs.draft_lengths or [0]:
                    self._lead("sample", np.array([stages, length], np.int32), self._all_allowed())
                report(done)
        if self.programs.encoder:
            self._carry_out(self.programs.encoder.warm_up_orders())
        # A write past the last slot is dropped.
        self._assign(nowhere := len(self.state.page_table), [])
        self._remember(nowhere, [], [], SamplingParams())
        self.fork(Fork(0, 0, 0, 0), 0)
        hidden = np.zeros((1, self.programs.config.hidden_size), np.float32)
        self.hosts.fetch([*self.score(hidden, np.zeros(1, np.int32))])
        jax.block_until_ready(self.state)

    def forget_media(self) -> None:
        if self.programs.encoder:
            self._lead("forget", np.zeros(1, np.uint8))

    def sleep(self) -> None:
        self._lead("sleep", np.zeros(1, np.uint8))

    def wake_up(self) -> None:
        self._lead("wake", np.zeros(1, np.uint8))

    def recover(self) -> None:
        """Replace the state if it is gone, as when a step took it by donation and was interrupted."""
        if any(array.is_deleted() for array in jax.tree.leaves(self.state)):
            self._free_state()  # There is no room for the new beside what is left of the old.
            self.state = self._new_state()

    def follow(self) -> None:
        """Run each program that process 0 runs, until it finishes."""
        self.hosts.follow(self._execute)

    def _free_state(self) -> None:
        self._forwarded = self._uncommitted = None
        jax.tree.map(lambda array: array.delete(), self.state)

    def _new_state(self) -> steps.State:
        described = self.programs.state
        caches, drafting = reserve((described.caches, described.drafting))
        return allocate(described._replace(caches=(), drafting=None))._replace(caches=caches, drafting=drafting)

    def _admit(self, sequence: Sequence) -> None:
        params, place = sequence.params, (sequence.group, sequence.slot)
        slot = sequence.group * len(self.state.page_table) // self.groups + sequence.slot
        filtered = params.temperature > 0 and (params.top_k > 0 or params.top_p < 1)
        self._stages[place] = _PENALIZE * has_penalty(params) | _TRUNCATE * filtered
        self._stages[place] |= _RATE * (sequence.logprobs is not None)
        self._settings[place] = settings(sequence)
        if len(sequence.pages) > 1:  # A lone page goes with its step.
            self._assign(slot, sequence.pages)
        if has_penalty(params):
            self._remember(slot, sequence.prompt, sequence.generated, params)

    def _forward(self, chunks: list[Chunk], bucket: Bucket) -> None:
        self.bucket = bucket
        self._lead("decode" if bucket.decode else "mixed", *pack(chunks, bucket, self._settings, self.groups))

    def _assign(self, slot: int, pages: list[int]) -> None:
        row = np.zeros(self.state.page_table.shape[1], np.int32)
        row[: len(pages)] = pages
        self._lead("assign", np.array(slot, np.int32), row)

    def _remember(self, slot: int, prompt: list[int], generated: list[int], params: SamplingParams) -> None:
        vocabulary, biases = self.programs.vocabulary, params.logit_bias or {}

        def padded(values: Iterable[float], dtype: type) -> np.ndarray:
            return np.array([*values, *[vocabulary.size] * MOST_BIASED][:MOST_BIASED], dtype)

        count = functools.partial(np.bincount, minlength=vocabulary.size)
        seen = count(np.array(prompt, int)) > 0, count(np.array(generated, int)).astype(np.int32)
        stops = *vocabulary.stop_token_ids * (not params.ignore_eos), *(params.stop_token_ids or ())
        lists = padded(biases, np.int32), padded(biases.values(), np.float32), padded(stops, np.int32)
        self._lead("remember", np.array(slot, np.int32), *seen, *lists)

    def _all_allowed(self) -> np.ndarray:
        rows, vocab = self._forwarded.logits.shape
        return np.full((rows, -(-vocab // 32)), 2**32 - 1, np.uint32)

    def _carry_out(self, orders: Iterable[tuple[Any, ...]]) -> None:
        for order in orders:
            self._lead(*order)

    def _lead(self, program: str, *arrays: np.ndarray) -> Any:
        return self.hosts.lead(self._execute, program, arrays)

    def _execute(self, program: str, *arrays: Any) -> Any:
        programs, (caches, page_table, history, latest, drafting) = self.programs, self.state
        match program:
            case "decode" | "mixed":
                media = programs.encoder.media if programs.encoder and program == "mixed" else None
                inputs = programs.weights, caches, page_table, latest, *arrays, media
                caches, page_table, self._forwarded, self._uncommitted = programs.forward(
                    *inputs, decode=program == "decode"
                )
            case "sample":
                (stages, draft_length), *allowed = arrays
                return self._sample(stages, *allowed)._replace(drafts=self._speculate(int(draft_length)))
            case "score":
                return programs.score(programs.weights, *arrays)
            case "encode" | "place" | "forget" if programs.encoder:
                programs.encoder.execute(program, *arrays)
            case "sleep":
                return self._free_state()
            case "wake":
                return self.recover()
            case "fork":
                caches, drafting = programs.fork(caches, drafting, *arrays)
            case "assign":
                page_table = programs.replace_row(page_table, *arrays)
            case "remember":
                history = programs.replace_row(history, arrays[0], steps.History(*arrays[1:]))
        self.state = steps.State(caches, page_table, history, latest, drafting)

    def _sample(self, stages: int, *allowed: np.ndarray) -> Outputs:
        programs, state, (raw, hidden, rows, drafts, _, experts) = self.programs, self.state, self._forwarded
        logits = programs.penalize(raw, rows, state.history, drafts) if stages & _PENALIZE else raw
        logits = programs.restrict(logits, *allowed) if allowed else logits
        logits = programs.truncate(logits, rows, self._usable) if stages & _TRUNCATE else logits
        history, latest, tokens = programs.sample(state.history, state.latest, logits, rows, self._usable, drafts)
        self.state = state._replace(history=history, latest=latest)
        experts = programs.gather(experts) if experts is not None and self.groups > 1 else experts
        hidden = programs.gather(hidden) if stages & _SCORE else hidden
        return Outputs(tokens, programs.rate(raw, tokens) if stages & _RATE else None, hidden, raw, None, experts)

    def _speculate(self, length: int) -> Drafts | None:
        """Bring the lightning states and the proposer up to the accepted tokens, and draft the next."""
        if (programs := self.programs.drafting) is None:
            return None
        (caches, page_table, history, latest, drafting), rows, drafts = self.state, self._forwarded.rows, None
        if self._uncommitted:
            caches = programs.commit(caches, self._uncommitted, rows, latest)
        drafting = programs.update(programs.weights, drafting, page_table, latest, rows, self._forwarded.fed)
        if length:
            drafting, latest, drafts = programs.propose(programs.weights, drafting, page_table, latest, rows, length)
        self.state = steps.State(caches, page_table, history, latest, drafting)
        return drafts
