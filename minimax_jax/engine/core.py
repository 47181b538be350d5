"""The engine's loop: plan a step, run it, and hand each sequence its results."""

import contextlib
import itertools
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32

from minimax_jax.distributed import ALONE, Hosts
from minimax_jax.engine.allocator import Allocator
from minimax_jax.engine.balancer import Balancer
from minimax_jax.engine.routed_experts import RoutedExperts
from minimax_jax.engine.sampler import NO_TOKEN
from minimax_jax.engine.scheduler import Scheduler
from minimax_jax.engine.sequence import Chunk, Fork, Sequence
from minimax_jax.engine.sizing import Capacity
from minimax_jax.engine.speculation.policy import Policy
from minimax_jax.engine.speculation.proposer import Proposer
from minimax_jax.engine.worker.buckets import Bucket
from minimax_jax.engine.worker.packing import locate
from minimax_jax.engine.worker.runner import Outputs, Runner
from minimax_jax.engine.worker.steps import REJECTED, Scores
from minimax_jax.errors import InputError
from minimax_jax.model.meshes import own_mesh
from minimax_jax.model.stack import MiniMax
from minimax_jax.outputs import Logprob, TokenLogprobs
from minimax_jax.progress import progress_bar
from minimax_jax.tokenizer import Tokenizer
from pallas_kernels.dispatch import is_host


class _Launched(NamedTuple):
    """A step whose results the host has yet to read."""

    chunks: list[Chunk]
    outputs: Outputs
    bucket: Bucket
    forks: list[list[Fork]]
    """By group."""
    pages: list[list[int]]
    """Those of each chunk's sequence, which may have given them up since."""


class Engine:
    """Not thread-safe: one thread adds sequences and steps.

    Each step is launched before the last one's tokens are read, so the devices do not wait for the host. A
    sequence that turns out to have stopped has had one step too many, whose result is dropped.
    """

    def __init__(
        self,
        model: MiniMax,
        tokenizer: Tokenizer | None,
        capacity: Capacity,
        hosts: Hosts = ALONE,
        proposer: Proposer | None = None,
    ) -> None:
        self.vocabulary = model.vocabulary
        self.tokenizer = tokenizer
        self.capacity = capacity
        self.runner = Runner(model, capacity, hosts, proposer)
        self.policy = Policy(model, proposer, self.runner.buckets) if proposer else None
        # Two steps' drafts may be accepted before the host knows, and then the proposer looks further.
        lookahead = 2 * proposer.length + proposer.lookahead if proposer else 0
        pools = capacity.pages, capacity.max_num_seqs, capacity.snapshots, capacity.prefix_caching, lookahead
        budgets = capacity.max_num_batched_tokens, self.runner.buckets[-1].tokens
        self.schedulers = [Scheduler(Allocator(*pools), *budgets) for _ in range(self.runner.groups)]
        self.balancer = Balancer(self.schedulers)
        self.launches_past_drafts = not is_host(model.mesh)
        """A CPU pays for a wide step even if the last has left no draft, so there it is better to look first."""
        self.asleep, self._fetch, self._proposer = False, hosts.fetch, proposer
        self._experts = (
            RoutedExperts(model.config, self.runner.groups, capacity.pages) if capacity.routed_experts else None
        )
        self._unread: _Launched | None = None

    def finish(self, sequences: list[Sequence], *, show_progress: bool = False) -> None:
        bar = progress_bar("Generating", len(sequences), show_progress)
        with bar as report, contextlib.closing(self.run(sequences)) as steps:
            for done in itertools.accumulate(steps):
                report(done)

    def run(self, sequences: list[Sequence]) -> Generator[int, None, None]:
        """Step until these have finished, yielding how many each step ends. Stopping early frees what they hold."""
        unfinished = sequences[::-1]
        try:
            for sequence in sequences:
                self.balancer.add(sequence)
            while unfinished:
                gained = [] if unfinished[-1].finished else self.step()
                while unfinished and unfinished[-1].finished:
                    if failure := unfinished.pop().failure:
                        raise failure
                yield sum(sequence.finished for sequence in gained)
        finally:
            for sequence in reversed(unfinished):
                self.balancer.remove(sequence)
            if not self.balancer.running:
                self.wait()

    def wait(self) -> None:
        """Return once the devices are idle, as they must be when the program goes on to exit."""
        if self._unread:
            self._results(self._unread.outputs)

    def take_weights(self, model: MiniMax) -> None:
        self.start_afresh()
        self.runner.programs.take_weights(model, self._proposer)

    def sleep(self) -> None:
        if not self.asleep:
            self.start_afresh()
            self.runner.sleep()
        self.asleep = True

    def wake_up(self) -> None:
        self.runner.wake_up()
        self.asleep = False

    def start_afresh(self) -> None:
        """Forget all that has been computed. Unfinished sequences go on from the tokens that the host has read."""
        self.wait()
        self._forget_steps()
        self.runner.forget_media()

    def check_awake(self) -> None:
        if self.asleep:
            raise InputError("The engine is asleep. Call wake_up() first.")

    def _forget_steps(self) -> None:
        self._unread = None
        for scheduler in self.schedulers:
            scheduler.start_afresh()

    @own_mesh()
    def step(self) -> list[Sequence]:
        """One pass over the weights, for chunks of prompts and every decoding sequence. Returns those that gained."""
        self.check_awake()
        try:
            before, self._unread, gained = self._unread, None, []
            if before and before.bucket.width > 1 and not self.launches_past_drafts:
                gained, before = self._read(before), None
            plans = self.balancer.plan()
            for group, plan in enumerate(plans):
                for fork in plan.forks:
                    self.runner.fork(fork, group)
            if chunks := [chunk for plan in plans for chunk in plan.decode + plan.prefill]:
                decode = not any(plan.prefill for plan in plans)
                chunks, draft_length = self.policy.plan(chunks, decode=decode) if self.policy else (chunks, 0)
                slots, pages = [chunk.sequence.slot for chunk in chunks], [chunk.sequence.pages for chunk in chunks]
                self.runner.forward(chunks, decode=decode)
                self.balancer.launched(chunks)
                if before and any(chunk.sequence.constraint for chunk in before.chunks):
                    # Only the sampler needs to know what may come next, so that is worked out while the model runs.
                    gained, before = gained + self._read(before), None
                outputs = self.runner.sample(chunks, slots, draft_length)
                self._unread = _Launched(chunks, outputs, self.runner.bucket, [plan.forks for plan in plans], pages)
            gained += self._read(before) if before else []
            if self._unread and all(
                not decode and all(each.emits for each in prefill[-1:]) for _, decode, prefill in plans
            ):
                # With nothing else to keep the devices busy for, a first token need not wait for the next launch.
                gained, self._unread = gained + self._read(self._unread), None
            return gained
        except BaseException as error:
            # After Ctrl-C the cache may be a step ahead of the sequences. Recomputing them is always right.
            self._forget_steps()
            self.runner.recover()
            if any(array.is_deleted() for array in self.runner.programs.weights):
                raise InputError(
                    "The engine's weights have been donated to a training step. Give update_weights the new model."
                ) from error
            raise

    def _results(self, outputs: Outputs) -> Any:
        return self._fetch((outputs.tokens, outputs.scores, outputs.drafts, outputs.routed_experts))

    def _read(self, launched: _Launched) -> list[Sequence]:
        (chunks, outputs, bucket, forks, pages), gained, width = launched, [], launched.bucket.width
        chosen, scores, drafts, experts = self._results(outputs)
        tokens = chosen.reshape(-1, width).tolist()
        if self._experts:
            self._experts.fork(forks)
        for (chunk, row, offset), own_pages in zip(locate(chunks, bucket), pages, strict=True):
            sequence, start, end, emits, *_ = chunk
            if self._experts:
                self._experts.write(chunk, own_pages, experts[offset:])
            sequence.unread -= emits
            sequence.unverified -= chunk.drafts
            if positions := sequence.unscored(end):
                first = offset + positions.start - start
                self._score_prompt(sequence, positions, np.asarray(outputs.hidden)[first : first + len(positions)])
            if emits and not sequence.finished:
                known = len(sequence.tokens)
                self._emit_all(sequence, [token for token in tokens[row] if token != REJECTED], scores, row * width)
                if self.policy and not sequence.failure:
                    self.policy.observe(chunk, sequence.tokens[known:], [] if drafts is None else drafts[row].tolist())
                if self._experts and sequence.finished:
                    sequence.routed_experts = self._experts.read(chunk, own_pages)
                gained.append(sequence)
            if sequence.finished:
                self.balancer.remove(sequence)
        self._look_ahead([sequence for sequence in gained if sequence.constraint and not sequence.finished])
        return gained

    def _emit_all(self, sequence: Sequence, tokens: list[int], scores: Scores, first_row: int) -> None:
        """One by one, as if each had had its own step, so that a stop among them drops the rest."""
        for place, token in enumerate(tokens):
            if place and sequence.constraint:
                self._look_ahead([sequence])
            if sequence.finished:
                return
            if place and sequence.slot >= 0:
                sequence.computed += 1
            self._emit(sequence, token, scores, first_row + place)

    def _look_ahead(self, constrained: list[Sequence]) -> None:
        kinds: set[Any] = {type(sequence.constraint) for sequence in constrained}
        for kind in kinds:
            batch = [sequence for sequence in constrained if type(sequence.constraint) is kind]
            for sequence, error in zip(batch, kind.look_ahead([each.constraint for each in batch]), strict=True):
                if error:
                    sequence.failure = error
                    self.balancer.remove(sequence)

    def _emit(self, sequence: Sequence, token: int, scores: Scores, row: int) -> None:
        if sequence.prompt_logits is not None:
            sequence.finish_reason = "length"
        elif token == NO_TOKEN:
            sequence.failure = FloatingPointError(
                f"The logits after token {len(sequence.tokens)} are not finite. The weights are damaged or, if dtype "
                "is float16, an activation overflowed: use bfloat16."
            )
        else:
            if sequence.logprobs is not None:
                sequence.logprobs.append(self._logprobs(token, scores, row, sequence.params.logprobs))
            sequence.append(token, self.vocabulary.stop_token_ids)

    def _score_prompt(self, sequence: Sequence, positions: range, hidden: Float32[np.ndarray, "tokens hidden"]) -> None:
        # Nothing follows the last token of a sequence that is only scored.
        targets = [*sequence.tokens[positions.start + 1 : positions.stop + 1], 0]
        for logits, scores, count in self.runner.score(hidden, np.array(targets)):
            if sequence.prompt_logits is not None:
                sequence.prompt_logits.extend(np.asarray(logits)[:count])
            elif (found := sequence.prompt_logprobs) is not None:
                scores, best = self._fetch(scores), sequence.params.prompt_logprobs
                for row in range(count):
                    found.append(self._logprobs(sequence.tokens[len(found)], scores, row, best))

    def _logprobs(self, token: int, scores: Scores, row: int, best: int | None) -> TokenLogprobs:
        logprob, rank, top_logprobs, top_ids = (column[row].tolist() for column in scores)
        found: dict[int, Any] = {token: (logprob, rank)}
        for place, (other, value) in enumerate(zip(top_ids[:best], top_logprobs[:best], strict=True), start=1):
            found.setdefault(other, (value, place))
        tokenizer = self.tokenizer
        return {
            each: Logprob(value, place, tokenizer.decode([each]) if tokenizer else None)
            for each, (value, place) in found.items()
        }
