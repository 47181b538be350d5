"""Which of a group's tokens run in each step: first come, first served."""

from collections import deque
from typing import NamedTuple

from minimax_jax.engine.allocator import Allocator
from minimax_jax.engine.sequence import Chunk, Fork, Sequence
from minimax_jax.model.cache import pages_for


class Plan(NamedTuple):
    """Every step advances all decoding sequences, so a long prompt delays them by one chunk at a time."""

    forks: list[Fork]
    """These come before the step."""
    decode: list[Chunk]
    prefill: list[Chunk]


class Scheduler:
    def __init__(self, allocator: Allocator, prompt_tokens: int, step_tokens: int) -> None:
        """A step has at most `step_tokens`, of which `prompt_tokens` may be prompts'."""
        self.allocator = allocator
        self.prompt_tokens, self.step_tokens = prompt_tokens, step_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Oldest first."""
        self.preemptions = 0

    def can_start_more(self) -> bool:
        """Whether the next step would have a slot, a page and some of its budget left for another sequence."""
        held = self.allocator
        return (
            held.slots.available > len(self.waiting)
            and held.pages.available > sum(pages_for(each.length) for each in self.waiting)
            and self.prompt_tokens > sum(each.length - each.computed - 1 for each in (*self.running, *self.waiting))
        )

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
            sequence.unread, sequence.unverified, sequence.draft = 0, 0, []

    def plan(self) -> Plan:
        self._make_room()
        plan, prompts = Plan([], [], []), list[Sequence]()
        for sequence in self.running:  # A fork adds to these.
            if self.waiting and self._leads(sequence) and sequence.computed == sequence.prompt_length - 1:
                self._fork(sequence, plan)
            if (length := sequence.length) - sequence.computed > 1:
                prompts.append(sequence)
            elif not (sequence.unread and length >= sequence.max_length):
                plan.decode.append(self.allocator.next_chunk(sequence, 1))

        budget = min(self.prompt_tokens, self.step_tokens - len(plan.decode))
        while budget and (prompts or self._admit()):
            sequence = prompts.pop(0) if prompts else self.running[-1]
            # It stops short of its last token if others are waiting to go on from there too.
            left = sequence.length - sequence.computed - bool(self.waiting and self._leads(sequence))
            if left:
                chunk = self.allocator.next_chunk(sequence, min(left, sequence.max_chunk, budget))
                # Only a step with prompts in it takes embeddings from the tower.
                (plan.decode if chunk.length == 1 and not any(chunk.placeholders) else plan.prefill).append(chunk)
                budget -= chunk.length
        return plan

    def _leads(self, sequence: Sequence) -> bool:
        """Whether the next in the queue is another completion of this sequence's prompt, and can share its prefill."""
        other = self.waiting[0]
        fresh = other.tokens is sequence.tokens and not (
            sequence.unread or other.unread or other.unscored(other.length)
        )
        return fresh and bool(self.allocator.slots.available)

    def _fork(self, parent: Sequence, plan: Plan) -> None:
        while self.waiting and self._leads(parent) and (fork := self.allocator.fork(parent, self.waiting[0])):
            plan.forks.append(fork)
            self.running.append(self.waiting.popleft())

    def launched(self, chunk: Chunk) -> None:
        """The devices run steps in order, so from now on later steps can count on this chunk."""
        self.allocator.advance(chunk)
        chunk.sequence.unread += chunk.emits
        chunk.sequence.unverified += chunk.drafts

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
        if not self.waiting or self.waiting[0].unread or any(map(self._leads, self.running)):
            return False
        if not self.allocator.admit(self.waiting[0]):
            return False
        self.running.append(self.waiting.popleft())
        return True
