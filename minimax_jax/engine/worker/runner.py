"""Runs chunks on the devices, and owns the state that stays there. With several hosts, each has a runner."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32, Int

from minimax_jax.distributed import Hosts
from minimax_jax.engine.sequence import Chunk, Sequence
from minimax_jax.engine.sizing import Capacity
from minimax_jax.engine.worker import steps
from minimax_jax.engine.worker.buckets import Bucket, make_buckets, smallest_bucket
from minimax_jax.engine.worker.packing import has_penalty, pack
from minimax_jax.engine.worker.programs import Programs
from minimax_jax.model.cache import allocate, pages_for, reserve
from minimax_jax.model.stack import MiniMax
from pallas_kernels.dispatch import is_host

SCORED_ROWS = 32
"""Prompt positions are scored this many at a time, so their logits take little device memory."""

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, model: MiniMax, capacity: Capacity, hosts: Hosts, buckets: list[Bucket] | None = None) -> None:
        """A caller that will run only some `buckets` names them, so that the others are never compiled."""
        self.config = model.config
        self.hosts = hosts
        self.programs = Programs(model, capacity)
        self.buckets = buckets or make_buckets(capacity.max_num_seqs, capacity.max_num_batched_tokens)
        self.table_width = pages_for(capacity.max_model_len)
        self._inputs_structure: Any = jax.tree.structure(pack([], self.buckets[0], self.table_width))
        if not is_host(model.mesh):
            self._compile()
        self.state: steps.State = self._new_state()

    def run(self, chunks: list[Chunk], *, decode: bool) -> steps.Outputs:
        """Feed the chunks, packed end to end, in the smallest bucket that holds them."""
        bucket = smallest_bucket(self.buckets, sum(chunk.length for chunk in chunks), len(chunks), decode=decode)
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.start == sequence.reused and has_penalty(sequence.params):
                self._remember(sequence.slot, sequence.prompt, sequence.generated)
        if constrained := [chunk.sequence for chunk in chunks if chunk.constrained]:
            self._allow(constrained)
        return self._step(chunks, bucket)

    def score(
        self, hidden: Float32[np.ndarray, "tokens hidden"], targets: Int[np.ndarray, " tokens"]
    ) -> Iterator[tuple[Float32[jax.Array, "rows vocab"], steps.Scores, int]]:
        """The logits and scores of prompt positions, block by block, each with its number of real rows."""
        for start in range(0, len(hidden), SCORED_ROWS):
            count = min(SCORED_ROWS, len(hidden) - start)
            rows = np.minimum(start + np.arange(SCORED_ROWS), len(hidden) - 1)
            logits, scores = self._lead("score", hidden[rows], targets[rows].astype(np.int32))
            yield logits, scores, count

    def warm_up(self) -> None:
        """Compile every program, by running it on padding, which changes no sequence's state."""
        for bucket in self.buckets:
            self._step([], bucket)
        list(self.score(np.zeros((1, self.config.hidden_size), np.float32), np.zeros(1, np.int32)))
        # A write past the last slot is dropped.
        self._remember(len(self.state.history.generated), [], [])
        self._allow([])

    def recover(self) -> None:
        """Replace the state if a step took it by donation and was interrupted before handing it back."""
        if any(array.is_deleted() for array in jax.tree.leaves(self.state)):
            # There is no room for the new beside what is left of the old.
            jax.tree.map(lambda array: array.delete(), self.state)
            self.state = self._new_state()

    def follow(self) -> None:
        """Run each program that process 0 runs, until it finishes."""
        self.hosts.follow(self._execute)

    def _compile(self) -> None:
        """Compile what runs the model while the cache's memory is still free, since autotuning tries real buffers."""
        programs = self.programs
        logger.info("Compiling %d steps, which later runs reuse", len(self.buckets))
        for bucket in self.buckets:
            programs.compile_step(pack([], bucket, self.table_width), decode=bucket.decode)
        hidden = np.zeros((SCORED_ROWS, self.config.hidden_size), np.float32)
        programs.score.lower(programs.weights, hidden, np.zeros(SCORED_ROWS, np.int32)).compile()

    def _new_state(self) -> steps.State:
        described = self.programs.state
        return allocate(described._replace(caches=()))._replace(caches=reserve(described.caches))

    def _step(self, chunks: list[Chunk], bucket: Bucket) -> steps.Outputs:
        inputs = pack(chunks, bucket, self.table_width)
        return self._lead("decode" if bucket.decode else "prefill", *jax.tree.leaves(inputs))

    def _remember(self, slot: int, prompt: list[int], generated: list[int]) -> None:
        count = functools.partial(np.bincount, minlength=self.config.vocab_size)
        seen = count(np.array(prompt, int)) > 0, count(np.array(generated, int)).astype(np.int32)
        self._lead("remember", np.array(slot, np.int32), *seen)

    def _allow(self, sequences: list[Sequence]) -> None:
        allowed = np.zeros(self.state.allowed.shape, np.uint32)
        for sequence in sequences:
            assert sequence.constraint is not None
            allowed[sequence.slot] = sequence.constraint.allowed
        self._lead("allow", allowed)

    def _lead(self, program: str, *arrays: np.ndarray) -> Any:
        return self.hosts.lead(self._execute, program, arrays)

    def _execute(self, program: str, *arrays: Any) -> Any:
        programs = self.programs
        if program == "score":
            return programs.score(programs.weights, *arrays)
        if program == "remember":
            history = programs.remember(self.state.history, arrays[0], steps.History(*arrays[1:]))
            self.state = self.state._replace(history=history)
            return None
        if program == "allow":
            self.state = self.state._replace(allowed=programs.allow(*arrays))
            return None
        inputs = jax.tree.unflatten(self._inputs_structure, arrays)
        self.state, outputs = programs.step(self.state, inputs, decode=program == "decode")
        return outputs
