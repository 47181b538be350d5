"""From the text of a reply, whole or piece by piece, to its reasoning, its content and its tool calls."""

import functools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from minimax_jax.chat.formats.base import ReplyFormat
from minimax_jax.chat.scanner import Reading, Scanner
from minimax_jax.structured.schema import Schema, Tool, argument_schemas

Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    """More of a reply. A "call" has the tool's name, and the "arguments" after it add up to that call's JSON."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class Turn:
    """What must be known to read a reply."""

    format: ReplyFormat
    thinking: bool | None = None
    """Whether the prompt has opened the reasoning or closed it. None leaves that to the model."""
    tools: Mapping[str, Schema] = field(default_factory=dict)
    """With none, whatever looks like a call is content."""

    @classmethod
    def after(cls, prompt: str, format: ReplyFormat, tools: Sequence[Tool] | None) -> Self:
        """Only the prompt's very end counts, since its text may name the tags too."""
        ends = (
            opened for tag, opened in zip(format.think, (True, False), strict=False) if prompt.rstrip().endswith(tag)
        )
        return cls(format, next(ends, None), argument_schemas(tools or ()) if format.calls else {})


class ReplyParser:
    def __init__(self, turn: Turn) -> None:
        self._turn, self._text = turn, Scanner()
        self._parts: list[Part] = []
        self._ids: list[str] = []
        self._broken = False
        self._padding = ["\n"] * turn.format.padded
        self._openings = self._padded(turn.format.calls[0]) if turn.tools else []
        self._reading = self._read()

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        """What this text adds to the reply."""
        known = len(self._parts)
        self._text.text += text
        self._text.ended = last
        next(self._reading, None)
        return self._parts[known:]

    def call_id(self, index: int) -> str:
        return self._ids[index]

    @property
    def made_calls(self) -> bool:
        """Whether there were calls, and all were whole."""
        return bool(self._ids) and not self._broken

    @property
    def message(self) -> dict[str, Any]:
        """The reply so far in OpenAI's form, which can be appended to the conversation."""
        texts: dict[str, list[str]] = {"reasoning": [], "content": []}
        calls: list[list[str]] = []
        for kind, text in self._parts:
            if kind == "call":
                calls.append([])
            (texts[kind] if kind in texts else calls[-1]).append(text)
        reasoning, content = map("".join, texts.values())
        message: dict[str, Any] = {"role": "assistant", "content": content or (None if calls else "")}
        if self._turn.format.think:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [
                {"id": each, "type": "function", "function": {"name": name, "arguments": "".join(arguments)}}
                for each, (name, *arguments) in zip(self._ids, calls, strict=True)
            ]
        return message

    def _read(self) -> Reading[None]:
        text, content = self._text, functools.partial(self._add, "content")
        opening = (yield from self._read_reasoning()) if self._turn.format.think else None
        while opening := opening or (yield from text.pour(content, *self._openings)):
            yield from self._read_calls(text.position - len(opening))
            opening = None
            # Where a call broke into the reasoning, its closing tag may still follow.
            if (yield from text.take_after_space(*self._turn.format.think[1:])):
                yield from self._skip_padding(2)

    def _read_reasoning(self) -> Reading[str | None]:
        """Returns the tag that opens the calls, if that is what ended the reasoning."""
        text, (opening, closing) = self._text, self._turn.format.think
        # A model may repeat the tag that the prompt ends with.
        tag = yield from text.take_after_space(opening, closing)
        if tag == opening:
            yield from self._skip_padding(1)
        if tag == opening or (tag is None and self._turn.thinking):
            tag = yield from text.pour(
                functools.partial(self._add, "reasoning"), *self._padded(closing), *self._openings
            )
        if tag in self._openings:
            return tag
        yield from self._skip_padding(2 if tag else 0)
        return None

    def _read_calls(self, start: int) -> Reading[None]:
        """Text from which not even a name can be read goes to the content, so that nothing is lost."""
        text, format = self._text, self._turn.format
        while not (yield from text.take_after_space(format.calls[1])):
            count = len(self._ids)
            if not (yield from format.read_call(text, self._begin, functools.partial(self._add, "arguments"))):
                if len(self._ids) > count:
                    self._broken = True
                else:
                    self._add("content", text.text[start : text.position])
                    if start < text.position:
                        return
                break
            start = text.position
        yield from text.take_space()

    def _begin(self, name: str) -> Schema:
        self._ids.append(f"call_{secrets.token_hex(12)}")
        self._parts.append(Part("call", name))
        return self._turn.tools.get(name) or Schema([], None)

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _padded(self, tag: str) -> list[str]:
        return [*(padding + tag for padding in self._padding), tag]

    def _skip_padding(self, lines: int) -> Reading[None]:
        for _ in range(lines):
            yield from self._text.take(*self._padding)


def parse_reply(turn: Turn, text: str) -> dict[str, Any]:
    parser = ReplyParser(turn)
    parser.feed(text, last=True)
    return parser.message
