"""From the text of a reply, whole or piece by piece, to its reasoning, its content and its tool calls."""

import functools
import secrets
from typing import Any, Literal, NamedTuple

from minimax_jax.chat.formats.base import ReplyFormat
from minimax_jax.chat.reasoning import read_reasoning
from minimax_jax.chat.scanner import Reading, Scanner
from minimax_jax.chat.turn import Turn
from minimax_jax.structured.schema import Schema

Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    """More of a reply. A "call" has the tool's name, and the "arguments" after it add up to that call's JSON."""

    kind: Kind
    text: str


class ReplyParser:
    def __init__(self, turn: Turn) -> None:
        self._turn, self._text = turn, Scanner()
        self._parts: list[Part] = []
        self._ids: list[str] = []
        self._broken = False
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
        text, turn, content = self._text, self._turn, functools.partial(self._add, "content")
        yield from read_reasoning(text, turn, functools.partial(self._add, "reasoning"))
        start, format = text.position, turn.format
        unopened = [each for tag in format.call_starts * format.tagged_calls for each in format.with_padding(tag)]
        if (yield from text.take_after_space(*turn.openings)):
            yield from self._read_calls(start)
        while tag := (yield from text.pour(content, *turn.openings, *unopened * bool(turn.tools))):
            start = text.position - len(tag)
            if tag in turn.openings or (yield from self._lacks_only_its_opening(start)):
                yield from self._read_calls(start)
            else:
                content(text.text[start : text.position])

    def _lacks_only_its_opening(self, start: int) -> Reading[bool]:
        """Whether a call outside any block is one: it is if the reply ends with a block's closing tag."""
        text, closing = self._text, self._turn.format.calls[1]
        tag = yield from text.skip_past(closing, *self._turn.openings)
        is_call = tag == closing and (yield from text.only_space_remains())
        text.position = start if is_call else text.position - len(tag or "")
        return is_call

    def _read_calls(self, start: int) -> Reading[None]:
        """Text from which not even a name can be read goes to the content, so that nothing is lost."""
        text, format = self._text, self._turn.format
        yield from text.take_after_space(format.calls[0])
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
        # Where a call broke into the reasoning, that is closed only now.
        while format.think and (yield from text.take_after_space(format.calls[1], format.think[1])):
            pass
        yield from text.take_space()

    def _begin(self, name: str) -> Schema:
        self._ids.append(f"call_{secrets.token_hex(12)}")
        self._parts.append(Part("call", name))
        return self._turn.tools.get(name) or Schema([], None)

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))


def parse_reply(turn: Turn, text: str) -> dict[str, Any]:
    parser = ReplyParser(turn)
    parser.feed(text, last=True)
    return parser.message


def is_block_of_calls(format: ReplyFormat, text: str) -> bool:
    """Whether the text is whole calls, to whatever tools, and nothing else."""
    parser = ReplyParser(Turn(format, thinking=False, tools={"": Schema([], None)}))
    return all(part.kind != "content" for part in parser.feed(text, last=True)) and parser.made_calls
