"""A reply's text, as its tokens arrive."""

from tokenizers.decoders import DecodeStream

from minimax_jax.config.sampling import SamplingParams
from minimax_jax.tokenizer import Tokenizer


class ReplyText:
    """Decodes incrementally, never splitting a character, and cuts the text at the first stop string."""

    def __init__(self, tokenizer: Tokenizer | None, params: SamplingParams, tags: tuple[str, ...] = ()) -> None:
        """The `tags` stay in the text even if they are special tokens, because a parser will look for them."""
        self.text = ""
        self._tokenizer = tokenizer
        self._stops = list(params.stop or ())
        self._skipped = tokenizer.special_ids(but=tags) if tokenizer and params.skip_special_tokens else set()
        self._stream = DecodeStream(skip_special_tokens=False)
        self._tokens: list[int] = []
        self._closed = False

    def add(self, token: int) -> str | None:
        """Decode one more token, and return the stop string that it completes, if any."""
        if self._tokenizer is None or token in self._skipped:
            return None
        self._tokens.append(token)
        searched = len(self.text)
        self.text += self._stream.step(self._tokenizer.backend, token) or ""
        found = [(self.text.find(stop, max(searched - len(stop) + 1, 0)), stop) for stop in self._stops]
        if matches := [(start, stop) for start, stop in found if start >= 0]:
            start, stop = min(matches)
            self.text, self._closed = self.text[:start], True
            return stop
        return None

    def close(self) -> None:
        """End the text, releasing any bytes that were waiting for the rest of their character."""
        if self._tokenizer is not None and not self._closed:
            self.text += self._tokenizer.decode(self._tokens)[len(self.text) :]
        self._closed = True

    @property
    def settled(self) -> int:
        """The length of the text that is safe to show, because no stop string can begin in it any more."""
        if self._closed:
            return len(self.text)
        begun = (size for stop in self._stops for size in range(1, len(stop)) if self.text.endswith(stop[:size]))
        return len(self.text) - max(begun, default=0)
