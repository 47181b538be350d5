"""A reply's text, as its tokens arrive."""

import bisect

from tokenizers.decoders import DecodeStream

from minimax_jax.chat.formats.base import PLAIN
from minimax_jax.chat.reasoning import ReasoningEnd
from minimax_jax.chat.turn import Turn
from minimax_jax.config.sampling import SamplingParams
from minimax_jax.tokenizer import Tokenizer


class ReplyText:
    """Decodes incrementally, never splitting a character, and cuts the text at the first stop string.

    In a chat, stop strings count only once the reasoning has ended, and the format's tags stay in the text even if they
    are special tokens, because a parser will look for them.
    """

    def __init__(self, tokenizer: Tokenizer | None, params: SamplingParams, turn: Turn | None = None) -> None:
        turn = turn or Turn(PLAIN)
        self.text = ""
        self.settled = 0
        """The length of the text that is safe to show, because no stop string can begin in it any more."""
        self._tokenizer, self._stops, self._answer = tokenizer, sorted(params.stop or ()), ReasoningEnd(turn)
        self._skipped = tokenizer.special_ids(turn.format.tags) if tokenizer and params.skip_special_tokens else set()
        self._stream = DecodeStream(skip_special_tokens=False)
        self._tokens: list[int] = []
        self._closed, self._keeps_stop, self._too_early = False, params.include_stop_str_in_output, params.min_tokens

    def add(self, token: int) -> str | None:
        """Decode one more token, and return the stop string that it completes, if any."""
        self._too_early -= 1
        if self._tokenizer is None or token in self._skipped:
            return None
        self._tokens.append(token)
        self.text += (piece := self._stream.step(self._tokenizer.backend, token) or "")
        if not self._stops:
            self.settled = len(self.text)
            return None
        self._answer.feed(piece)
        self.settled = len(self.text) if self._too_early >= 0 else max(self.settled, self._answer.position)
        return self._find_stop() if self._answer.found else None

    def close(self) -> None:
        """End the text, releasing any bytes that were waiting for the rest of their character."""
        if self._tokenizer is not None and not self._closed:
            self.text += self._tokenizer.decode(self._tokens)[len(self.text) :]
        self.settled, self._closed = len(self.text), True

    def _find_stop(self) -> str | None:
        """`settled` never goes back, so a whole reply costs one search of the sorted stops for each character."""
        if found := [(start, stop) for stop in self._stops if (start := self.text.find(stop, self.settled)) >= 0]:
            start, stop = min(found)
            self.settled = start + len(stop) * self._keeps_stop
            self.text, self._closed = self.text[: self.settled], True
            return stop
        while tail := self.text[self.settled :]:
            nearest = bisect.bisect_left(self._stops, tail)
            if nearest < len(self._stops) and self._stops[nearest].startswith(tail):
                break
            self.settled += 1
        return None
