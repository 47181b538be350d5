"""Holding a reply to a grammar, with llguidance.

Grammars are about text, as the parser is. So llguidance is told that a tag's token is just the tag's bytes, however the
tokenizer classes it, and that every other special token is none at all.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import UInt32
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from minimax_jax.errors import InputError
from minimax_jax.model.vocabulary import Vocabulary
from minimax_jax.tokenizer import Tokenizer

_executor = functools.cache(LLExecutor)


class GrammarMatcher:
    """One reply's place in a grammar. It is the engine's `Constraint`."""

    allowed: UInt32[np.ndarray, " vocab/32"]

    def __init__(self, matcher: LLMatcher, stops: UInt32[np.ndarray, " vocab/32"], size: int) -> None:
        self._matcher, self._stops, self._size, self._shared = matcher, stops, size, False
        if error := self.look_ahead([self])[0]:
            raise error

    def copy(self) -> Self:
        """A matcher can take megabytes, so each copy makes its own only once its reply has begun."""
        self._shared = True
        return copy.copy(self)

    def accept(self, token: int) -> bool:
        if self._shared:
            self._matcher, self._shared = self._matcher.deep_copy(), False
        self._matcher.consume_token(token)
        return self._matcher.is_stopped() and not self._matcher.is_error()

    @staticmethod
    def look_ahead(batch: Sequence["GrammarMatcher"]) -> list[InputError | None]:
        """llguidance fills the masks in parallel. Each has a bit more than the model's rows, for its own end token."""
        masks = allocate_token_bitmask(len(batch), batch[0]._size + 1)
        fill_next_token_bitmask_par(_executor(), [(each._matcher, row) for row, each in enumerate(batch)], masks)
        return [each._take(mask.view(np.uint32)) for each, mask in zip(batch, masks, strict=True)]

    def _take(self, mask: UInt32[np.ndarray, " words"]) -> InputError | None:
        allowed = mask[: len(self._stops)]
        self.allowed = allowed | self._stops if self._matcher.is_accepting() else allowed
        cause = self._matcher.get_error().strip().partition("\n")[0]
        return InputError(f"The schema cannot be enforced: {cause:.300}") if self._matcher.is_error() else None


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, tags: tuple[str, ...]) -> None:
        self.token_bytes = _token_bytes(tokenizer, vocabulary.size)
        unusable = tokenizer.special_ids(but=tags).union(vocabulary.untrained_ids, vocabulary.stop_token_ids)
        usable = [b"" if token in unusable else spelled for token, spelled in enumerate(self.token_bytes)]
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Spelling(tokenizer, usable)))
        stops = np.isin(np.arange(vocabulary.size + -vocabulary.size % 32), vocabulary.stop_token_ids)
        self._stops = np.packbits(stops, bitorder="little").view(np.uint32)

    def start(self, grammar: str, may_stop: bool) -> GrammarMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return GrammarMatcher(matcher, self._stops * may_stop, len(self.token_bytes))


class _Spelling:
    """A tokenizer as llguidance takes one. Its end token lies past the model's rows, and stands for the stops."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = [*tokens, b"\xff<end>"], len(tokens)
        self._tokenizer = tokenizer
        self._single = {spelled[0]: token for token, spelled in enumerate(tokens) if len(spelled) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of text that a grammar forces. If that names a special token, it is spelled byte by byte."""
        tokens = self._tokenizer.encode(text.decode())
        if b"".join(self.tokens[min(token, self.eos_token_id)] for token in tokens) == text:
            return tokens
        return [self._single[byte] for byte in text]


def _token_bytes(tokenizer: Tokenizer, size: int) -> list[bytes]:
    """For each of the model's rows. They are empty where a row has no token."""
    try:
        reader = LLTokenizer(tokenizer.backend.to_str(), eos_token=0, slices=[])
    except ValueError as error:
        raise InputError(f"The server cannot tell which bytes this tokenizer's tokens stand for: {error}") from error
    added = {token: each.content.encode() for token, each in tokenizer.backend.get_added_tokens_decoder().items()}
    return [added.get(token) or reader.decode_bytes([token] * (token in tokenizer.ids)) for token in range(size)]
