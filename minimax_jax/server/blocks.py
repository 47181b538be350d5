"""One reply as a stream of events on blocks of reasoning, content and calls. Each protocol only renames them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from minimax_jax.chat.parser import Part, ReplyParser
from minimax_jax.chat.turn import Turn
from minimax_jax.server.jobs import Update


@dataclass
class Block:
    kind: Literal["reasoning", "content", "call"]
    index: int
    """Among the reply's blocks."""
    name: str = ""
    call_index: int = -1
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    cut_off: bool = False

    @property
    def text(self) -> str:
        """A call's is the JSON of its arguments."""
        return "".join(self.pieces)


class Event(NamedTuple):
    phase: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""


class Reply:
    def __init__(self, turn: Turn | None) -> None:
        assert turn is not None
        self.blocks: list[Block] = []
        self.parser, self._calls = ReplyParser(turn), 0

    def feed(self, update: Update) -> Iterator[Event]:
        """Each block is as it stands at its event, so read that before taking the next."""
        for kind, text in self._runs(update):
            if kind == "call" or (kind != "arguments" and kind != (self.blocks and self.blocks[-1].kind)):
                yield from self._stop()
                new = functools.partial(Block, kind, len(self.blocks))
                self.blocks.append(
                    new(text, self._calls, self.parser.call_id(self._calls)) if kind == "call" else new()
                )
                self._calls += kind == "call"
                yield Event("start", self.blocks[-1])
            if kind != "call":
                self.blocks[-1].pieces.append(text)
                yield Event("delta", self.blocks[-1], text)
        if update.finish_reason and self.blocks:
            self.blocks[-1].cut_off = update.finish_reason == "length"
            yield from self._stop()

    def read(self, update: Update) -> list[Block]:
        """Of a reply that is not streamed."""
        for _ in self.feed(update):
            pass
        return self.blocks

    def _runs(self, update: Update) -> Iterator[Part]:
        parts = self.parser.feed(update.text, last=update.finish_reason is not None)
        for kind, run in itertools.groupby(parts, key=lambda part: part.kind):
            texts = [part.text for part in run]
            yield from (Part(kind, text) for text in (texts if kind == "call" else ["".join(texts)]))

    def _stop(self) -> list[Event]:
        return [Event("stop", block) for block in self.blocks[-1:]]
