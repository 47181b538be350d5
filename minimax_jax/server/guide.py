"""Holding a reply to a grammar, with llguidance.

Grammars are about text, as the parser is. So llguidance is told that a tag's token is just the tag's bytes, however the
tokenizer classes it, and that every other special token is none at all.
"""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import UInt32
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from minimax_jax.errors import InputError
from minimax_jax.tokenizer import Tokenizer
from minimax_jax.vocabulary import Vocabulary


class Guide:
    """One reply's place in a grammar. It is the engine's `Constraint`."""

    def __init__(self, matcher: LLMatcher, stops: UInt32[np.ndarray, " vocab/32"]) -> None:
        self._matcher, self._stops = matcher, stops
        self.allowed = self._look_ahead()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def accept(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self.allowed = self._look_ahead()
        return self._matcher.is_stopped()

    def _look_ahead(self) -> UInt32[np.ndarray, " vocab/32"]:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(self._stops)]
        if self._matcher.is_error():
            raise InputError(f"The schema cannot be enforced: {self._matcher.get_error().strip().splitlines()[0]:.300}")
        return allowed | self._stops if self._matcher.is_accepting() else allowed


class Guides:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, tags: Sequence[str]) -> None:
        self.token_bytes = _token_bytes(tokenizer, vocabulary.size)
        unusable = tokenizer.special_ids(but=tags).union(vocabulary.untrained_ids, vocabulary.stop_token_ids)
        usable = [b"" if token in unusable else spelled for token, spelled in enumerate(self.token_bytes)]
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Spelling(tokenizer, usable)))
        stops = np.isin(np.arange(vocabulary.size + -vocabulary.size % 32), vocabulary.stop_token_ids)
        self._stops = np.packbits(stops, bitorder="little").view(np.uint32)

    def start(self, grammar: str, may_stop: bool) -> Guide:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return Guide(matcher, self._stops * may_stop)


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
