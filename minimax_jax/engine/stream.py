"""One reply as an iterator of text."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

from minimax_jax.chat.formats.base import PLAIN
from minimax_jax.chat.parser import Part, ReplyParser, parse_reply
from minimax_jax.chat.turn import Turn
from minimax_jax.engine.core import Engine
from minimax_jax.engine.requests import Request
from minimax_jax.engine.sequence import Sequence
from minimax_jax.outputs import FinishReason


class TextStream(Iterator[str]):
    """Each `next` steps the engine until there is more text. Closing or dropping the stream frees the request."""

    def __init__(self, engine: Engine, request: Request) -> None:
        (self._sequence,), self._turn = request.sequences, request.turn or Turn(PLAIN)
        self._pieces = _pieces(engine, self._sequence)

    def __next__(self) -> str:
        return next(self._pieces)

    def parts(self) -> Iterator[Part]:
        """In place of the text as it was written: pairs of "reasoning" or "content", and more of that."""
        parser = ReplyParser(self._turn)
        for piece in self:
            yield from parser.feed(piece)
        yield from parser.feed("", last=True)

    @property
    def message(self) -> dict[str, Any]:
        return parse_reply(self._turn, self._sequence.reply.text)

    def close(self) -> None:
        self._pieces.close()

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._sequence.finish_reason


def _pieces(engine: Engine, sequence: Sequence) -> Generator[str, None, None]:
    shown = 0
    with contextlib.closing(engine.run([sequence])) as steps:
        for _ in steps:
            # Other callers may step the engine while this one is suspended, so look again after each piece.
            while (settled := sequence.reply.settled) > shown:
                yield sequence.reply.text[shown:settled]
                shown = settled
