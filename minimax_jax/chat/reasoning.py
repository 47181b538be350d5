"""Where a reply's reasoning ends and its answer begins.

That is at the closing tag, unless the model forgets it and goes straight to its calls. A model also drafts calls while
it reasons, so one counts only if nothing else follows it.
"""

from minimax_jax.chat.formats.base import ReplyFormat
from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.chat.turn import Turn


def read_reasoning(text: Scanner, turn: Turn, sink: Sink) -> Reading[None]:
    """Hand `sink` the reasoning, and move to the answer. A model may repeat a tag, even the prompt's last."""
    if not (format := turn.format).think:
        return
    (opening, closing), thinking = format.think, turn.thinking
    while (tag := (yield from text.take_after_space(opening, closing))) == opening:
        thinking = True
        yield from _skip_padding(text, format, lines=1)
    if thinking and tag is None:
        while (tag := (yield from text.pour(sink, *format.with_padding(closing), *turn.openings))) in turn.openings:
            start = text.position - len(tag)
            if (yield from _only_calls_remain(text, format)):
                text.position = start
                return
            sink(text.text[start : text.position])
    while tag:
        yield from _skip_padding(text, format, lines=2)
        tag = yield from text.take_after_space(closing)


def _only_calls_remain(text: Scanner, format: ReplyFormat) -> Reading[bool]:
    """From just after a tag that opens calls. If the answer is no, this moves past what is surely reasoning."""
    closing = format.think[1]
    while (yield from text.peek_after_space(*format.call_starts)):
        tag = yield from text.skip_past(format.calls[1], *format.with_padding(closing))
        if tag is None:
            return True
        if tag != format.calls[1]:
            # This ends an unfinished draft, or else it is part of an argument, and the block goes on to close.
            before = text.position - len(tag)
            if (yield from text.skip_past(*format.calls)) != format.calls[1]:
                text.position = before
                return False
        if not (yield from text.take_after_space(format.calls[0])):
            end = text.position
            yield from text.take_after_space(closing)
            last = yield from text.only_space_remains()
            text.position = end
            return last
    return False


def _skip_padding(text: Scanner, format: ReplyFormat, lines: int) -> Reading[None]:
    for _ in range(lines * format.padded):
        yield from text.take("\n")


class ReasoningEnd:
    """Follows a reply only as far as its answer."""

    def __init__(self, turn: Turn) -> None:
        self.found = False
        self.position = 0
        """Where the answer begins or, until that is `found`, the earliest that it can."""
        self._text = Scanner()
        self._reading = self._read(turn)

    def feed(self, text: str) -> None:
        if not self.found:
            self._text.text += text
            next(self._reading, None)

    def _read(self, turn: Turn) -> Reading[None]:
        def advance(_: str) -> None:
            self.position = self._text.position

        yield from read_reasoning(self._text, turn, advance)
        self.position, self.found = self._text.position, True
