"""Examples packed end to end into batches of one shape, in an order that the seed alone decides."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int32

from minimax_jax.training.examples import Example

BATCH_TOKENS = 1024
HELD_OUT, LEAST_TO_HOLD_OUT, MOST_HELD_OUT = 0.05, 20, 256
_ROUNDING = 64


class Packed(NamedTuple):
    """No example sees another. Rows of length 0 and the tokens after the last example are padding."""

    tokens: Int32[np.ndarray, "*batches tokens"]
    learned: Bool[np.ndarray, "*batches tokens"]
    lengths: Int32[np.ndarray, "*batches rows"]
    media: Float[np.ndarray, "*batches tokens hidden"] | None = None


class Packer(NamedTuple):
    tokens: int
    rows: int

    @staticmethod
    def fitting(training: list[Example], held_out: list[Example], batch_tokens: int | None) -> "Packer":
        """By default a batch grows to hold the longest example, and shrinks if all of the data is less."""
        lengths = sorted(len(example.tokens) for example in training + held_out)
        wanted = max(min(BATCH_TOKENS, sum(len(example.tokens) for example in training)), lengths[-1])
        tokens = batch_tokens or wanted + -wanted % _ROUNDING
        return Packer(tokens, rows=int(np.sum(np.cumsum(lengths) <= tokens)))

    def group(self, examples: Iterable[Example]) -> Iterator[list[Example]]:
        group: list[Example] = []
        size = 0
        for example in examples:
            if size + len(example.tokens) > self.tokens or len(group) == self.rows:
                yield group
                group, size = [], 0
            group.append(example)
            size += len(example.tokens)
        yield group

    def pack(self, groups: Iterable[list[Example]]) -> Packed:
        def padded(values: np.ndarray, size: int) -> np.ndarray:
            return np.pad(values, (0, size - len(values)))

        def one(group: list[Example]) -> tuple[np.ndarray, ...]:
            tokens = padded(np.concatenate([np.zeros(0, np.int32), *(each.tokens for each in group)]), self.tokens)
            learned = padded(np.concatenate([np.zeros(0, bool), *(each.learned for each in group)]), self.tokens)
            return tokens, learned, padded(np.array([len(each.tokens) for each in group], np.int32), self.rows)

        return Packed(*map(np.stack, zip(*map(one, groups), strict=True)))


def shuffled(examples: list[Example], seed: int) -> Iterator[Example]:
    """Without end, in a new order for each pass."""
    for epoch in itertools.count():
        yield from (examples[index] for index in np.random.default_rng([seed, epoch]).permutation(len(examples)))


def hold_out(lines: list[list[Example]], share: float | None, seed: int) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those to measure on. One line's examples stay together."""
    if share is None:
        count = min(round(HELD_OUT * len(lines)), MOST_HELD_OUT) if len(lines) >= LEAST_TO_HOLD_OUT else 0
    else:
        count = int(np.ceil(share * len(lines)))
    chosen = set(np.random.default_rng(seed).permutation(len(lines))[:count].tolist())
    training, measuring = (
        [each for i, line in enumerate(lines) if (i in chosen) == held for each in line] for held in (False, True)
    )
    return training, measuring
