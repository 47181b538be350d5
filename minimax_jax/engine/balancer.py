"""Which group runs each sequence. A sequence is placed once some group could start it, and then stays there."""

from collections import deque

from minimax_jax.engine.allocator import prefixes
from minimax_jax.engine.scheduler import Plan, Scheduler
from minimax_jax.engine.sequence import Chunk, Sequence
from minimax_jax.model.cache import pages_for

_PREFILL_COST = 4
"""Of computing a page, in pages of context to decode from. So many requests share a prefix before it is copied."""


class Balancer:
    """Each group has a scheduler, with pages and a prefix cache of its own. They all plan the same steps."""

    def __init__(self, schedulers: list[Scheduler]) -> None:
        self.schedulers = schedulers
        self._unplaced: deque[Sequence] = deque()

    @property
    def running(self) -> int:
        return sum(len(each.running) for each in self.schedulers)

    @property
    def waiting(self) -> int:
        return len(self._unplaced) + sum(len(each.waiting) for each in self.schedulers)

    def add(self, sequence: Sequence) -> None:
        (self._unplaced if len(self.schedulers) > 1 else self.schedulers[0].waiting).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, finished or not, and free what it holds."""
        if sequence.slot < 0 and sequence in self._unplaced:
            self._unplaced.remove(sequence)
        self.schedulers[sequence.group].remove(sequence)

    def plan(self) -> list[Plan]:
        """One for each group."""
        while self._unplaced and (ready := [each for each in self.schedulers if each.can_start_more()]):
            tokens = self._place(self._unplaced.popleft(), ready).tokens
            # A prompt's other completions must be queued before its prefill ends, or they could not share it.
            while self._unplaced and self._unplaced[0].tokens is tokens:
                self._place(self._unplaced.popleft(), self.schedulers)
        return [each.plan() for each in self.schedulers]

    def launched(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.schedulers[chunk.sequence.group].launched(chunk)

    def _place(self, sequence: Sequence, ready: list[Scheduler]) -> Sequence:
        """In the group where it costs least, among those that are ready and those that hold the most of its prefix."""
        held = {each: _held_pages(each, sequence) for each in self.schedulers}
        most, least = max(held.values()), min(held.values())
        holders = [each for each in self.schedulers if held[each] == most > least]
        if len(holders) == 1 and _is_its_own(holders[0], sequence, most):
            chosen = holders[0]
        else:
            # Of equals, that whose prefix cache has the most room left.
            chosen = min(
                holders + ready,
                key=lambda each: (_load(each) - _PREFILL_COST * held[each], -len(each.allocator.pages.free)),
            )
        sequence.group = self.schedulers.index(chosen)
        chosen.waiting.append(sequence)
        return sequence


def _held_pages(scheduler: Scheduler, sequence: Sequence) -> int:
    if scheduler.waiting and scheduler.waiting[-1].tokens is sequence.tokens:
        return pages_for(sequence.length)
    return scheduler.allocator.cached_pages(sequence)


def _is_its_own(scheduler: Scheduler, sequence: Sequence, pages: int) -> bool:
    """Whether no other sequence there is using this prefix, as with a conversation's next turn.

    That is worth waiting for, but not behind more sequences than the group can run at once.
    """
    if len(scheduler.waiting) >= len(scheduler.allocator.slots.places):
        return False
    end = slice(pages - 1, pages)
    others = (*scheduler.running, *scheduler.waiting)
    return not any(each.tokens is sequence.tokens or prefixes(each)[end] == prefixes(sequence)[end] for each in others)


def _load(scheduler: Scheduler) -> int:
    """A step reads a shared page once for each of its sequences."""
    return sum(pages_for(each.length) for each in (*scheduler.running, *scheduler.waiting))
