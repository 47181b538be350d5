"""What one prompt's images and videos may cost. Each is counted from its header, before it is decoded."""

import gc
import math
import threading
import time
import weakref

import numpy as np
from jaxtyping import UInt8

from minimax_jax.errors import Busy, ContextLengthError, InputError
from minimax_jax.multimodal.resizing import TOKEN_SIDE, Size

MOST_SOURCE_PIXELS = 80_000_000
"""Of one picture or frame as it is given."""
MOST_DECODED_FRAMES, MOST_DECODED_PIXELS = 2**16, 2**35
MOST_HELD_PIXELS = 301_056_000
"""Once they are resized."""
FETCH_SECONDS = 30


class SharedRoom:
    """For the resized pixels of all the requests that a server has taken. A small file can become a great many."""

    def __init__(self, pixels: int = 8 * MOST_HELD_PIXELS) -> None:
        self._free, self._lock = pixels, threading.RLock()

    def take(self, count: int, holder: object) -> None:
        """For as long as `holder` lives."""
        if count > self._free:
            gc.collect()
        with self._lock:
            if count > self._free:
                raise Busy("The server holds as many images as it can. Try again shortly.")
            self._free -= count
        weakref.finalize(holder, self._give_back, count)

    def _give_back(self, count: int) -> None:
        with self._lock:
            self._free += count


class Allowance:
    """It must be kept for as long as the pixels are."""

    def __init__(self, max_tokens: int, room: SharedRoom | None = None) -> None:
        self._max_tokens, self._room = max_tokens, room
        self._frames = self._decoded = self._held = 0
        self._fetching = 0.0

    def expect(self, size: Size, frames: int) -> None:
        """Refuse what a header announces, if decoding it would pass a limit."""
        if math.prod(size) > MOST_SOURCE_PIXELS:
            raise too_many_pixels()
        if (
            self._frames + frames > MOST_DECODED_FRAMES
            or self._decoded + frames * math.prod(size) > MOST_DECODED_PIXELS
        ):
            raise InputError(
                f"a prompt may have at most {MOST_DECODED_FRAMES:,} frames and {MOST_DECODED_PIXELS:,} pixels to decode"
            )

    def decode(self, size: Size) -> None:
        self.expect(size, 1)
        self._frames, self._decoded = self._frames + 1, self._decoded + math.prod(size)

    def hold(self, size: Size) -> UInt8[np.ndarray, "1 height width 3"]:
        """Room for a resized frame. Two of a video's share their tokens, so this counts half of each."""
        self._held += (count := math.prod(size))
        if self._held > MOST_HELD_PIXELS:
            raise InputError(f"a prompt may have at most {MOST_HELD_PIXELS:,} pixels in all once they are resized")
        if self._held > 2 * self._max_tokens * TOKEN_SIDE**2:
            raise ContextLengthError(f"it brings the prompt to more than the {self._max_tokens} tokens that fit")
        if self._room:
            self._room.take(count, self)
        return np.empty((1, size[1], size[0], 3), np.uint8)

    def fetch_seconds(self) -> float:
        """Those that are left, counted from the prompt's first fetch."""
        self._fetching = self._fetching or time.monotonic()
        return FETCH_SECONDS - (time.monotonic() - self._fetching)


def too_many_pixels() -> InputError:
    return InputError(f"it has more than {MOST_SOURCE_PIXELS:,} pixels. Scale it down")
