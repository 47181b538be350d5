"""Which tokens run in each step: first come, first served."""

from collections import deque
from typing import NamedTuple

from minimax_jax.engine.allocator import Allocator
from minimax_jax.engine.sequence import Chunk, Sequence


class Plan(NamedTuple):
    """Every step advances all decoding sequences, so a long prompt delays them by one chunk at a time."""

    prefill: list[Chunk]
    decode: list[Chunk]


class Scheduler:
    def __init__(self, allocator: Allocator, prefill_tokens: int, prefill_rows: int) -> None:
        self.allocator = allocator
        self.prefill_tokens = prefill_tokens
        self.prefill_rows = prefill_rows
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Oldest first."""
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, finished or not, and free what it holds."""
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.allocator.release(sequence)

    def start_afresh(self) -> None:
        """Trust nothing on the devices: start every sequence again from the tokens that the host has read."""
        while self.running:
            self._preempt_youngest()
        self.allocator.clear()
        for sequence in self.waiting:
            sequence.unread = 0

    def plan(self) -> Plan:
        self._make_room()
        plan, budget = Plan([], []), self.prefill_tokens

        def can_prefill() -> bool:
            return budget > 0 and len(plan.prefill) < self.prefill_rows

        index = 0
        while index < len(self.running) or (can_prefill() and self._admit()):
            sequence, index = self.running[index], index + 1
            if sequence.unread and sequence.length >= sequence.max_length:
                continue
            length = min(sequence.length - sequence.computed, sequence.max_chunk)
            if length == 1:
                plan.decode.append(self.allocator.next_chunk(sequence, 1))
            elif can_prefill():
                plan.prefill.append(self.allocator.next_chunk(sequence, min(length, budget)))
                budget -= plan.prefill[-1].length
        return plan

    def launched(self, chunks: list[Chunk]) -> None:
        """The devices run steps in order, so from now on later steps can count on these chunks."""
        for chunk in chunks:
            self.allocator.advance(chunk)
            chunk.sequence.unread += chunk.emits

    def _make_room(self) -> None:
        """Find a page for every newly sampled token, preempting the youngest sequences if pages have run out.

        They go back to the head of the queue and are recomputed later. Any one sequence fits the cache alone, so the
        oldest always advances.
        """
        index = 0
        while index < len(self.running):
            if self.allocator.grow(self.running[index]):
                index += 1
            else:
                self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        youngest = self.running.pop()
        self.allocator.release(youngest)
        if not youngest.finished:
            self.waiting.appendleft(youngest)
            self.preemptions += 1

    def _admit(self) -> bool:
        if not self.waiting or self.waiting[0].unread or not self.allocator.admit(self.waiting[0]):
            return False
        self.running.append(self.waiting.popleft())
        return True
