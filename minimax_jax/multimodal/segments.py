"""Resized pixels as the tower takes them, and their places in a prompt."""

import bisect
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, UInt8

from minimax_jax.model.vision import PATCHES_A_TOKEN, bucket_for, padding
from minimax_jax.multimodal.resizing import TOKEN_SIDE

_PATCH_SIDE = TOKEN_SIDE // 2


class Segment:
    """What the tower attends within: one image, or a few pairs of a video's frames."""

    def __init__(self, frames: UInt8[np.ndarray, "frames height width 3"], allowance: object = None) -> None:
        self.frames, self._allowance = frames, allowance
        self.pairs, self._grid = -(-len(frames) // 2), (frames.shape[1] // TOKEN_SIDE, frames.shape[2] // TOKEN_SIDE)
        self.tokens = self.pairs * self._grid[0] * self._grid[1]
        digest = hashlib.sha256(repr(frames.shape).encode())
        digest.update(frames.data)
        self.digest = digest.digest()

    def patches(
        self,
    ) -> tuple[UInt8[np.ndarray, "bucket values"], Int32[np.ndarray, "bucket 3"], Int32[np.ndarray, ""]]:
        """The tower's arguments. They go by pair, by token, and then within its 2x2. A still serves as both frames."""
        (rows, columns), count = self._grid, PATCHES_A_TOKEN * self.tokens
        pixels, positions, _ = padding(bucket_for(count))
        cut = self.frames.reshape(self.pairs, -1, rows, 2, _PATCH_SIDE, columns, 2, _PATCH_SIDE, 3)
        shape = self.pairs, rows, columns, 2, 2
        pixels[:count].reshape(*shape, 3, 2, _PATCH_SIDE, _PATCH_SIDE)[...] = cut.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7)
        pair, row, column, down, across = np.indices(shape).reshape(5, -1)
        positions[:count] = np.stack([pair, 2 * row + down, 2 * column + across], axis=1)
        return pixels, positions, np.array(count, np.int32)


class Placeholder(NamedTuple):
    """A run of a prompt's tokens, whose embeddings are a segment's from row `first` on."""

    start: int
    length: int
    segment: Segment
    first: int = 0


def within(placeholders: Sequence[Placeholder], start: int, end: int) -> Iterator[Placeholder]:
    """The parts that lie between these positions, which they then count from `start`."""
    for place in range(
        bisect.bisect(placeholders, start, key=lambda each: each.start + each.length), len(placeholders)
    ):
        if (each := placeholders[place]).start >= end:
            return
        begins, ends = max(each.start, start), min(each.start + each.length, end)
        yield Placeholder(begins - start, ends - begins, each.segment, each.first + begins - each.start)
