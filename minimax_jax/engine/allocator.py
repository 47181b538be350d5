"""Who holds which KV pages and lightning states, and which of them a new sequence can reuse.

A full page is named by a digest of every token and image up to its end. A snapshot is a lightning state there, and has
the same name. A sequence starts after the longest prefix that has all of its pages and, in a hybrid, a snapshot.
Snapshots are never copied: one step writes its state there in place of the slot, and the next reads it from there.

Nothing is cleared on release: the model never reads a position or a state that was not written for those tokens.
"""

import hashlib
import itertools
from array import array

from minimax_jax.engine.pool import Pool
from minimax_jax.engine.sequence import Chunk, Fork, Sequence
from minimax_jax.model.cache import pages_for
from minimax_jax.multimodal.segments import within
from pallas_kernels.attention import PAGE_SIZE


class Allocator:
    def __init__(self, pages: int, slots: int, snapshots: int, prefix_caching: bool, lookahead: int = 0) -> None:
        """A sequence has pages for `lookahead` positions past its tokens, in which to try drafts."""
        self.pages, self.slots = Pool(range(pages)), Pool(range(slots))
        self.snapshots = Pool(range(slots, slots + snapshots))
        self.prefix_caching, self.lookahead = prefix_caching, lookahead

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence a slot and pages for all of its tokens, or nothing if there is no room for that."""
        if not self.slots.available:
            return False
        found = self._find_pages(sequence)
        shared = self._with_state(sequence, found)
        if self._pages_needed(sequence) - len(shared) > self.pages.available - len(self.pages.idle.keys() & shared):
            return False

        sequence.slot, sequence.pages = self.slots.take(), list(map(self.pages.share, shared))
        sequence.published, sequence.computed = len(shared), len(shared) * PAGE_SIZE
        sequence.reused = sequence.computed
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.reused
        if shared and (snapshot := self.snapshots.find(sequence.prefixes[len(shared) - 1])) is not None:
            sequence.snapshot = self.snapshots.share(snapshot)
        # Where this prompt parts from an earlier one, a third is likely to. Its own last page serves the next turn.
        sequence.edges = [len(found) * PAGE_SIZE, (sequence.length - 1) // PAGE_SIZE * PAGE_SIZE]
        return self.grow(sequence)

    def cached_pages(self, sequence: Sequence) -> int:
        """The number that it would not have to compute."""
        return len(self._with_state(sequence, self._find_pages(sequence)))

    def fork(self, parent: Sequence, sequence: Sequence) -> Fork | None:
        """Admit a sequence at the point that another with the same prompt has reached, if there is room."""
        if not (self.slots.available and self.pages.available):
            return None
        *full, last = parent.pages[: pages_for(parent.length)]
        sequence.slot, sequence.pages = self.slots.take(), [*map(self.pages.share, full), self.pages.take()]
        sequence.computed = sequence.reused = sequence.cached_tokens = parent.computed
        sequence.prefixes, sequence.published = parent.prefixes.copy(), parent.published
        self.grow(sequence)
        return Fork(
            last, sequence.pages[len(full)], parent.slot if parent.snapshot < 0 else parent.snapshot, sequence.slot
        )

    def grow(self, sequence: Sequence) -> bool:
        """Give a running sequence pages for all of its tokens, if there is room."""
        if sequence.computed >= (sequence.published + 1) * PAGE_SIZE:
            self._publish(sequence)
        if (missing := self._pages_needed(sequence) - len(sequence.pages)) <= 0:
            return True
        if missing > self.pages.available:
            return False
        sequence.pages.extend(self.pages.take() for _ in range(missing))
        return True

    def next_chunk(self, sequence: Sequence, most: int) -> Chunk:
        """Up to `most` tokens, and fewer if the state on the way is worth a snapshot."""
        start, end, target = sequence.computed, sequence.computed + most, sequence.slot
        if self.snapshots.available and self._shares(sequence):
            in_reply = end > sequence.prompt_length and end % PAGE_SIZE == 0 and not sequence.unverified
            if edges := [edge for edge in sequence.edges if start < edge <= end] or [end] * in_reply:
                end, target = edges[0], self.snapshots.take()
        source = sequence.slot if sequence.snapshot < 0 else sequence.snapshot
        return Chunk(sequence, start, end, end == sequence.length, source, target)

    def advance(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        self._leave_snapshot(sequence)
        sequence.computed = chunk.end
        if chunk.target != sequence.slot:
            sequence.snapshot = chunk.target

    def release(self, sequence: Sequence) -> None:
        if sequence.slot < 0:
            return
        self._publish(sequence)
        self._leave_snapshot(sequence)
        # A page is of no use without those before it, so the last should be the first to go.
        for page in reversed(sequence.pages):
            self.pages.give_back(page)
        self.slots.give_back(sequence.slot)
        sequence.pages, sequence.slot, sequence.computed, sequence.drafted = [], -1, 0, 0

    def forget_prefixes(self) -> None:
        self.pages.forget_all()
        self.snapshots.forget_all()

    def clear(self) -> None:
        """With no sequence running, take back whatever an interrupted step left held."""
        self.pages, self.slots, self.snapshots = (Pool(old.places) for old in (self.pages, self.slots, self.snapshots))

    def _pages_needed(self, sequence: Sequence) -> int:
        return pages_for(min(sequence.length + self.lookahead, sequence.max_length))

    def _shares(self, sequence: Sequence) -> bool:
        """`LLM.logits` promises to feed every token, in chunks of the caller's size."""
        return self.prefix_caching and sequence.prompt_logits is None

    def _find_pages(self, sequence: Sequence) -> list[int]:
        """Those of its first pages that are cached. Any token whose logits are wanted has to be fed."""
        if not self._shares(sequence):
            return []
        fed_from = next(iter(sequence.unscored(sequence.length)), sequence.length - 1)
        found = map(self.pages.find, prefixes(sequence)[: fed_from // PAGE_SIZE])
        return list(itertools.takewhile(lambda page: page is not None, found))  # type: ignore[arg-type]

    def _with_state(self, sequence: Sequence, pages: list[int]) -> list[int]:
        """As many of these pages as end where the sequence can start."""
        count = len(pages)
        while count and self.snapshots.places and self.snapshots.find(sequence.prefixes[count - 1]) is None:
            count -= 1
        return pages[:count]

    def _publish(self, sequence: Sequence) -> None:
        """Name what the steps launched so far will have written, as far as the host knows its tokens."""
        full = min(sequence.computed, len(sequence.tokens)) // PAGE_SIZE
        if full == sequence.published or not self._shares(sequence):
            return
        names = prefixes(sequence)
        for index in range(sequence.published, full):
            self.pages.name(sequence.pages[index], names[index])
        sequence.published = full
        if sequence.snapshot >= 0 and sequence.computed == full * PAGE_SIZE:
            self.snapshots.name(sequence.snapshot, names[full - 1])
            if sequence.computed - PAGE_SIZE > sequence.prompt_length:
                # A reply keeps only its latest, or a long one would push out everyone else's.
                self.snapshots.forget(names[full - 2])

    def _leave_snapshot(self, sequence: Sequence) -> None:
        if sequence.snapshot >= 0:
            self.snapshots.give_back(sequence.snapshot)
        sequence.snapshot = -1


def prefixes(sequence: Sequence) -> list[bytes]:
    """The digests are cryptographic, so that no prompt can be made to pass for another's."""
    names = sequence.prefixes
    for index in range(len(names), len(sequence.tokens) // PAGE_SIZE):
        page = array("i", sequence.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
        before = names[-1] if names else hashlib.sha256(f"salt {sequence.cache_salt!a}".encode()).digest()
        shown = within(sequence.placeholders, index * PAGE_SIZE, (index + 1) * PAGE_SIZE)
        pixels = (
            array("i", (start, length, first)).tobytes() + segment.digest for start, length, segment, first in shown
        )
        names.append(hashlib.sha256(b"".join([before, page.tobytes(), *pixels])).digest())
    return names
