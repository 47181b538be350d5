"""The engine's loop: plan a step, run it, and hand each sequence its results."""

import dataclasses
from collections.abc import Generator, Iterable

import jax
import numpy as np
from jaxtyping import Float32

from minimax_jax.engine.allocator import Allocator
from minimax_jax.engine.runner import Runner
from minimax_jax.engine.scheduler import Scheduler
from minimax_jax.engine.sequence import Chunk, Sequence
from minimax_jax.engine.sizing import Capacity
from minimax_jax.engine.steps import Scores
from minimax_jax.engine.text import ReplyText
from minimax_jax.errors import InputError, check_integer, check_token_ids
from minimax_jax.model.stack import MiniMax
from minimax_jax.outputs import Logprob, TokenLogprobs
from minimax_jax.params import SamplingParams
from minimax_jax.sampling import NO_TOKEN
from minimax_jax.tokenizer import Tokenizer


class Engine:
    """Not thread-safe: one thread adds sequences and steps."""

    def __init__(self, model: MiniMax, tokenizer: Tokenizer | None, capacity: Capacity, seed: int | None) -> None:
        self.vocabulary = model.vocabulary
        self.tokenizer = tokenizer
        self.capacity = capacity
        self.runner = Runner(model, capacity)
        largest = self.runner.buckets[-1]
        self.scheduler = Scheduler(Allocator(capacity.pages, capacity.max_num_seqs), largest.tokens, largest.rows)
        self._seeds = np.random.SeedSequence(seed)

    def completions(self, name: str, prompt: Iterable[int], params: SamplingParams) -> list[Sequence]:
        """Check a request, and make its `n` sequences. Nothing runs until they are passed to `run`."""
        # A copy is checked afresh, and is safe from later changes to the caller's object.
        params = dataclasses.replace(params)
        tokens = self._check_prompt(name, prompt, room=1)
        if params.stop_token_ids:
            check_token_ids("stop_token_ids", params.stop_token_ids, ndim=1, vocab_size=self.vocabulary.size)
        if params.stop and self.tokenizer is None:
            raise InputError("Stop strings need a tokenizer, and this checkpoint has none. Use stop_token_ids.")

        seeds = self._seeds if params.seed is None else np.random.SeedSequence(params.seed)
        longest = self.capacity.max_model_len
        return [
            Sequence(
                tokens=tokens.copy(),
                params=params,
                key=seed.generate_state(2),
                max_length=min(len(tokens) + (params.max_tokens or longest), longest),
                max_chunk=longest,
                reply=ReplyText(self.tokenizer, params),
                logprobs=None if params.logprobs is None else [],
                prompt_logprobs=None if params.prompt_logprobs is None or index else [None],
            )
            for index, seed in enumerate(seeds.spawn(params.n))
        ]

    def logits(self, prompt: Iterable[int], chunk_size: int | None) -> Float32[np.ndarray, "tokens vocab"]:
        tokens, most = self._check_prompt("token_ids", prompt, room=0), self.capacity.max_num_batched_tokens
        if chunk_size is not None:
            check_integer("chunk_size", chunk_size, least=1)
            if min(chunk_size, len(tokens)) > most:
                raise InputError(
                    f"chunk_size is {chunk_size}, but max_num_batched_tokens is {most}. Raise that to match."
                )
        params, rows = SamplingParams(temperature=0), list[np.ndarray]()
        key, reply = np.zeros(2, np.uint32), ReplyText(None, params)
        for _ in self.run([Sequence(tokens, params, key, len(tokens), chunk_size or most, reply, prompt_logits=rows)]):
            pass
        return np.stack(rows)

    def run(self, sequences: list[Sequence]) -> Generator[None, None, None]:
        """Step until these sequences have finished, yielding after each step. Stopping early frees what they hold."""
        unfinished = sequences[::-1]
        try:
            for sequence in sequences:
                self.scheduler.add(sequence)
            while unfinished:
                if not unfinished[-1].finished:
                    self.step()
                while unfinished and unfinished[-1].finished:
                    if failure := unfinished.pop().failure:
                        raise failure
                yield
        finally:
            for sequence in reversed(unfinished):
                self.scheduler.remove(sequence)

    def step(self) -> None:
        """Run one chunk of prompts, and one token of every decoding sequence."""
        plan = self.scheduler.plan()
        try:
            for chunks, decode in [(plan.prefill, False), (plan.decode, True)]:
                if chunks:
                    self._run(chunks, decode)
        except BaseException:
            # After Ctrl-C the cache may be a step ahead of the sequences. Recomputing them is always right.
            self.scheduler.preempt_all()
            self.runner.recover()
            raise

    def _run(self, chunks: list[Chunk], decode: bool) -> None:
        outputs = self.runner.run(chunks, decode=decode)
        tokens, offset = np.asarray(outputs.tokens).tolist(), 0
        for row, chunk in enumerate(chunks):
            sequence = chunk.sequence
            sequence.computed = chunk.end
            if chunk.start < sequence.prompt_length and (
                sequence.prompt_logprobs or sequence.prompt_logits is not None
            ):
                self._score_prompt(chunk, np.asarray(outputs.hidden)[offset : offset + chunk.length])
            offset += chunk.length
            if chunk.emits:
                self._emit(sequence, tokens[row], outputs.scores, row)
            if sequence.finished:
                self.scheduler.remove(sequence)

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

    def _score_prompt(self, chunk: Chunk, hidden: Float32[np.ndarray, "tokens hidden"]) -> None:
        sequence = chunk.sequence
        logits, logprobs = sequence.prompt_logits, sequence.prompt_logprobs
        # A preempted sequence passes the same positions again, so carry on from the first that is not yet recorded.
        if logits is not None:
            start, end = len(logits), chunk.end
        else:
            start, end = len(logprobs or ()) - 1, min(chunk.end, sequence.prompt_length - 1)
        positions = np.arange(start, end)
        targets = np.array([*sequence.tokens[start + 1 : end + 1], 0])
        for block, scores, count in self.runner.score(hidden[positions - chunk.start], targets):
            if logits is not None:
                logits.extend(np.asarray(block)[:count])
            elif logprobs is not None:
                for row in range(count):
                    logprobs.append(
                        self._logprobs(sequence.tokens[len(logprobs)], scores, row, sequence.params.prompt_logprobs)
                    )

    def _logprobs(self, token: int, scores: Scores, row: int, count: int | None) -> TokenLogprobs:
        logprob, rank, top_logprobs, top_ids = (x[row].tolist() for x in jax.device_get(scores))
        found = {token: (logprob, rank)}
        for place, (other, value) in enumerate(zip(top_ids[:count], top_logprobs[:count], strict=True), start=1):
            found.setdefault(other, (value, place))
        tokenizer = self.tokenizer
        return {id_: Logprob(*entry, tokenizer.decode([id_]) if tokenizer else None) for id_, entry in found.items()}

    def _check_prompt(self, name: str, prompt: Iterable[int], room: int) -> list[int]:
        check_token_ids(name, prompt, ndim=1, vocab_size=self.vocabulary.size)
        tokens, longest = np.asarray(prompt).tolist(), self.capacity.max_model_len
        if len(tokens) + room > longest:
            raise InputError(
                f"{name} has {len(tokens)} tokens, but max_model_len is {longest}{', reply included' if room else ''}. "
                "Shorten it or raise max_model_len."
            )
        return tokens
