"""Who owns which KV pages and which state slot."""

from minimax_jax.cache import pages_for
from minimax_jax.engine.sequence import Sequence


class Allocator:
    """Nothing is cleared on release: the model never reads a position or a state that its sequence has not written."""

    def __init__(self, pages: int, slots: int) -> None:
        self.free_pages = list(reversed(range(pages)))
        self.free_slots = list(reversed(range(slots)))

    def reserve(self, sequence: Sequence) -> bool:
        """Give a sequence a slot and pages for all of its tokens, or nothing if there is no room for that."""
        missing = pages_for(min(sequence.length, sequence.max_length)) - len(sequence.pages)
        if missing > len(self.free_pages) or (sequence.slot < 0 and not self.free_slots):
            return False
        if sequence.slot < 0:
            sequence.slot = self.free_slots.pop()
        sequence.pages.extend(self.free_pages.pop() for _ in range(missing))
        return True

    def release(self, sequence: Sequence) -> None:
        self.free_pages.extend(reversed(sequence.pages))
        if sequence.slot >= 0:
            self.free_slots.append(sequence.slot)
        sequence.pages, sequence.slot, sequence.computed = [], -1, 0
