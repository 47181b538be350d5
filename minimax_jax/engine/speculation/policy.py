"""How many tokens each step verifies and drafts: as many as are expected to give the most tokens for their time."""

from collections import Counter

from minimax_jax.engine.sequence import Chunk, Sequence
from minimax_jax.engine.speculation.cost import StepCost
from minimax_jax.engine.speculation.proposer import NO_DRAFT, Proposer
from minimax_jax.engine.worker.buckets import Bucket, draft_lengths
from minimax_jax.model.stack import MiniMax
from minimax_jax.outputs import SpecDecodingStats

_WEIGHT_OF_A_TOKEN = 0.08
"""In a sequence's moving average of acceptance."""
_PROBE_EVERY = 8
"""While drafts do not pay, one is still made after this many steps, to see whether that has changed."""


class Policy:
    """A draft is compared with what follows it even if it is never verified, so measuring costs the target nothing."""

    def __init__(self, model: MiniMax, proposer: Proposer, buckets: list[Bucket]) -> None:
        self.stats = SpecDecodingStats(num_accepted_tokens_per_pos=[0] * proposer.length)
        self._buckets, self._cost = [each for each in buckets if each.decode], StepCost(model, proposer)
        self._lengths, self._is_free, self._idle = draft_lengths(proposer.length), not proposer.passes(1), 0

    def plan(self, chunks: list[Chunk], *, decode: bool) -> tuple[list[Chunk], int]:
        """The chunks with the drafts that they are to verify, and the length of the drafts that follow this step.

        A step that has prompts in it verifies none: its time is spent on arithmetic already.
        """
        length = self.choose([chunk.sequence for chunk in chunks])
        if decode and length:
            # A snapshot must be of the state at the end of a page.
            chunks = [
                each._replace(drafts=min(length, each.sequence.drafted)) if each.target == each.sequence.slot else each
                for each in chunks
            ]
        self._idle = 0 if length else self._idle + 1
        count = self._lengths[-1] if self._is_free else length or self._lengths[0] * (self._idle % _PROBE_EVERY == 0)
        for chunk in chunks:
            chunk.sequence.drafted = count * chunk.emits
        return chunks, count * any(chunk.emits for chunk in chunks)

    def choose(self, sequences: list[Sequence]) -> int:
        # A lookup that has just found nothing is unlikely to find more a token later.
        chances = [each.acceptance for each in sequences if each.draft[:1] != [NO_DRAFT]]
        if not chances:
            return 0
        # Of each width, the bucket with the fewest rows.
        rows = max(Counter(each.group for each in sequences).values())
        fitting = {each.width: each for each in reversed(self._buckets) if each.rows >= rows}

        def speed(width: int) -> float:
            tokens = len(sequences) + sum(chance**place for chance in chances for place in range(1, width))
            return tokens / self._cost(fitting[width], rows, len(sequences))

        return max(sorted(fitting), key=speed) - 1

    def observe(self, chunk: Chunk, tokens: list[int], draft: list[int]) -> None:
        """`tokens` are those that the step gave the sequence, and `draft` is for the next."""
        sequence = chunk.sequence
        made = [token for token in sequence.draft if token != NO_DRAFT]
        for guess, token in zip(made, tokens, strict=False):
            sequence.acceptance += _WEIGHT_OF_A_TOKEN * ((guess == token) - sequence.acceptance)
        if verified := min(len(made), chunk.drafts):
            self.stats.observe_draft(verified, len(tokens) - 1)
        sequence.draft = draft
