"""Keeping words out of a reply, as vLLM does: a word's last token is barred once the others have been written."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import UInt32

from minimax_jax.errors import InputError
from minimax_jax.tokenizer import Tokenizer


class BadWords:
    """An engine's `Constraint`, by itself or on top of a grammar's."""

    allowed: UInt32[np.ndarray, " vocab/32"]

    def __init__(self, words: Sequence[str], tokenizer: Tokenizer, vocab_size: int, grammar: Any = None) -> None:
        self._barred: dict[tuple[int, ...], list[int]] = {}
        for word in words:
            for *before, last in (tokenizer.encode(space + word.lstrip()) for space in ("", " ")):
                self._barred.setdefault(tuple(before), []).append(last)
        self._lengths, self._recent = set(map(len, self._barred)), tuple[int, ...]()
        self._grammar, self._all = grammar, np.full(-(-vocab_size // 32), 2**32 - 1, np.uint32)
        if error := self._bar():
            raise error

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._grammar = self._grammar and self._grammar.copy()
        return twin

    def accept(self, token: int) -> bool:
        self._recent = (*self._recent, token)[-1 - max(self._lengths) :]
        return bool(self._grammar and self._grammar.accept(token))

    @staticmethod
    def look_ahead(batch: Sequence["BadWords"]) -> list[InputError | None]:
        grammars = [each._grammar for each in batch if each._grammar]
        errors = iter(grammars[0].look_ahead(grammars) if grammars else ())
        return [(next(errors) if each._grammar else None) or each._bar() for each in batch]

    def _bar(self) -> InputError | None:
        self.allowed = (self._grammar.allowed if self._grammar else self._all).copy()
        for length in self._lengths:
            for token in self._barred.get(self._recent[-length:] if length else (), ()):
                self.allowed[token // 32] &= ~np.uint32(1 << token % 32)
        return None if self.allowed.any() else InputError("bad_words bars every token that the grammar allows.")
