"""Runs chunks on the device: packs them into a bucket's arrays, and owns the compiled programs and their state."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32, Int

from minimax_jax.cache import allocate, pages_for
from minimax_jax.engine import steps
from minimax_jax.engine.buckets import Bucket, make_buckets
from minimax_jax.engine.sequence import Chunk
from minimax_jax.engine.sizing import Capacity, describe_state
from minimax_jax.model.stack import MiniMax
from minimax_jax.params import SamplingParams
from minimax_jax.sampling import Options, Penalties
from minimax_jax.sharding import sharding

SCORED_ROWS = 32
"""Prompt positions are scored this many at a time, so their logits take little device memory."""


class Programs:
    """The jitted steps of one model, real or described. They take its weights as a flat list of arguments."""

    def __init__(self, model: MiniMax, capacity: Capacity) -> None:
        # Flattening a deep module takes milliseconds, so it is done once and not at every step.
        self.weights, structure = jax.tree.flatten(model)
        self.state = describe_state(model, capacity.kv_dtype, pages=capacity.pages, slots=capacity.max_num_seqs)
        # Naming the shardings of the results keeps the next call's arguments spelled the same.
        placed, everywhere = jax.tree.map(lambda x: x.sharding, self.state), sharding(model.mesh)

        def with_weights(function: Callable[..., Any]) -> Callable[..., Any]:
            def program(weights: list[jax.Array], *args: Any, **options: Any) -> Any:
                return function(jax.tree.unflatten(structure, weights), *args, **options)

            program.__name__ = function.__name__
            return program

        self.step = jax.jit(
            with_weights(steps.step), static_argnames="decode", donate_argnums=1, out_shardings=(placed, everywhere)
        )
        self.score = jax.jit(with_weights(steps.score), out_shardings=everywhere)
        self.remember = jax.jit(steps.remember, donate_argnums=0, out_shardings=placed.history)


class Runner:
    def __init__(self, model: MiniMax, capacity: Capacity) -> None:
        self.config = model.config
        self.programs = Programs(model, capacity)
        self.state: steps.State = allocate(self.programs.state)
        self.buckets = make_buckets(capacity.max_num_seqs, capacity.max_num_batched_tokens)
        self.table_width = pages_for(capacity.max_model_len)

    def run(self, chunks: list[Chunk], *, decode: bool) -> steps.Outputs:
        """Feed the chunks, packed end to end, in the smallest bucket that holds them."""
        tokens = sum(chunk.length for chunk in chunks)
        bucket = next(b for b in self.buckets if b.decode == decode and b.tokens >= tokens and b.rows >= len(chunks))
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.start == 0 and _has_penalty(sequence.params):
                self._remember(sequence.slot, sequence.prompt, sequence.generated)
        return self._step(chunks, bucket)

    def score(
        self, hidden: Float32[np.ndarray, "tokens hidden"], targets: Int[np.ndarray, " tokens"]
    ) -> Iterator[tuple[Float32[jax.Array, "rows vocab"], steps.Scores, int]]:
        """The logits and scores of prompt positions, block by block, each with its number of real rows."""
        for start in range(0, len(hidden), SCORED_ROWS):
            count = min(SCORED_ROWS, len(hidden) - start)
            rows = np.minimum(start + np.arange(SCORED_ROWS), len(hidden) - 1)
            logits, scores = self.programs.score(self.programs.weights, hidden[rows], targets[rows].astype(np.int32))
            yield logits, scores, count

    def warm_up(self) -> None:
        """Compile every program, by running it on padding, which changes no sequence's state."""
        for bucket in self.buckets:
            self._step([], bucket)
        list(self.score(np.zeros((1, self.config.hidden_size), np.float32), np.zeros(1, np.int32)))
        # A write past the last slot is dropped.
        self._remember(len(self.state.history.generated), [], [])

    def recover(self) -> None:
        """Replace the state if a step took it by donation and was interrupted before handing it back."""
        if any(array.is_deleted() for array in jax.tree.leaves(self.state)):
            self.state = allocate(self.programs.state)

    def _step(self, chunks: list[Chunk], bucket: Bucket) -> steps.Outputs:
        inputs = pack(chunks, bucket, self.table_width)
        self.state, outputs = self.programs.step(self.programs.weights, self.state, inputs, decode=bucket.decode)
        return outputs

    def _remember(self, slot: int, prompt: list[int], generated: list[int]) -> None:
        count = functools.partial(np.bincount, minlength=self.config.vocab_size)
        seen: Any = count(np.array(prompt, int)) > 0, count(np.array(generated, int)).astype(np.int32)
        history = self.programs.remember(self.state.history, np.int32(slot), steps.History(*seen))
        self.state = self.state._replace(history=history)


def pack(chunks: list[Chunk], bucket: Bucket, table_width: int) -> steps.Inputs:
    """The arrays of one step. Padding rows are empty and greedy, so they switch on no part of the sampler."""

    def column(values: list[Any], dtype: type, padding: Any = 0, size: int = bucket.rows) -> Any:
        return np.array(values + [padding] * (size - len(values)), dtype)

    params = [chunk.sequence.params for chunk in chunks]
    lengths = column([chunk.length for chunk in chunks], np.int32)
    starts: Any = np.arange(bucket.rows) if bucket.decode else np.cumsum(lengths) - lengths
    page_table: Any = np.zeros((bucket.rows, table_width), np.int32)
    for row, chunk in enumerate(chunks):
        page_table[row, : len(chunk.sequence.pages)] = chunk.sequence.pages
    return steps.Inputs(
        tokens=column([t for c in chunks for t in c.sequence.tokens[c.start : c.end]], np.int32, size=bucket.tokens),
        starts=starts.astype(np.int32),
        lengths=lengths,
        context=column([chunk.start for chunk in chunks], np.int32),
        page_table=page_table,
        slots=column([chunk.sequence.slot for chunk in chunks], np.int32),
        keys=column([chunk.sequence.key for chunk in chunks], np.uint32, (0, 0)),
        options=Options(
            temperature=column([p.temperature for p in params], np.float32),
            top_p=column([p.top_p for p in params], np.float32, 1),
            top_k=column([p.top_k for p in params], np.int32),
            min_p=column([p.min_p for p in params], np.float32),
        ),
        penalties=Penalties(
            presence=column([p.presence_penalty for p in params], np.float32),
            frequency=column([p.frequency_penalty for p in params], np.float32),
            repetition=column([p.repetition_penalty for p in params], np.float32, 1),
        ),
        penalized=column([chunk.emits and _has_penalty(chunk.sequence.params) for chunk in chunks], bool),
        wants_logprobs=column([any(p.logprobs is not None for p in params)], bool, size=1).reshape(()),
    )


def _has_penalty(params: SamplingParams) -> bool:
    return (params.presence_penalty, params.frequency_penalty, params.repetition_penalty) != (0, 0, 1)
