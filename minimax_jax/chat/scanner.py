"""Reading text that arrives in pieces.

A reader is a generator that yields whenever it cannot go on without more text. So it is written as if all the text were
there, and what it finds cannot depend on where the pieces were cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Found = TypeVar("Found")
Reading = Generator[None, None, Found]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def peek(self, *choices: str) -> Reading[str | None]:
        """The first of the choices that comes next, if any does."""
        for choice in choices:
            while self._may_become(choice, self.position):
                yield
            if self.text.startswith(choice, self.position):
                return choice
        return None

    def take(self, *choices: str) -> Reading[str | None]:
        """The same, and move past it."""
        found = yield from self.peek(*choices)
        self.position += len(found or "")
        return found

    def take_space(self) -> Reading[str]:
        start = self.position
        while True:
            self.position = _SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]
            if self.ended or self.position < len(self.text):
                return self.text[start : self.position]
            yield

    def take_after_space(self, *choices: str) -> Reading[str | None]:
        """Take white space and then one of the choices, or else nothing."""
        start = self.position
        yield from self.take_space()
        if (found := (yield from self.take(*choices))) is None:
            self.position = start
        return found

    def peek_after_space(self, *choices: str) -> Reading[str | None]:
        start = self.position
        found = yield from self.take_after_space(*choices)
        self.position = start
        return found

    def only_space_remains(self) -> Reading[bool]:
        start = self.position
        yield from self.take_space()
        ended, self.position = self.position == len(self.text), start
        return ended

    def pour(self, sink: Sink, *markers: str) -> Reading[str | None]:
        """Hand `sink` the text before the next marker, as soon as it cannot be part of one, and move past the marker.

        Returns that marker, or None if the text ends first.
        """
        pattern, longest = _any_of(markers), max(map(len, markers), default=0)
        while True:
            match = pattern.search(self.text, self.position)
            tail = range(max(self.position, len(self.text) - longest), match.start() + 1 if match else len(self.text))
            unsure = next((at for at in tail if any(self._may_become(each, at) for each in markers)), len(self.text))
            start, self.position = self.position, min(match.start(), unsure) if match else unsure
            if self.position > start:
                sink(self.text[start : self.position])
            if match and match.start() < unsure:
                self.position = match.end()
                return match[0]
            if self.ended:
                return None
            yield

    def skip_past(self, *markers: str) -> Reading[str | None]:
        """The same, with no use for the text. With no markers, it waits for the end."""
        return self.pour(len, *markers)

    def until(self, marker: str) -> Reading[str | None]:
        """The text before the marker, or None if it never comes."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.pour(pieces.append, marker)) else None

    def _may_become(self, marker: str, at: int) -> bool:
        return not self.ended and len(self.text) - at < len(marker) and marker.startswith(self.text[at:])


@functools.lru_cache(256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
