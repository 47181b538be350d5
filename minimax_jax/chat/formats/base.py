"""What a reply format must say. By itself this is plain text, with no reasoning and no calls."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.errors import InputError
from minimax_jax.structured.lark import Grammar, literal
from minimax_jax.structured.schema import Function, Schema

Begin = Callable[[str], Schema]
"""Announces a call by its name, and returns the schema of its arguments."""
Calls = Sequence[Mapping[str, Any]]
"""Each has a name and arguments."""


class ReplyFormat:
    name = "plain text"
    signs: tuple[str, ...] = ()
    """Text in a chat template that gives this format away."""
    think: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()
    """Each is an opening and a closing tag, or nothing."""
    call_starts: tuple[str, ...] = ()
    """How each call within those tags begins."""
    tagged_calls = False
    """Whether that is with a tag, which shows a call even if the block's own opening tag is missing."""
    always_thinks = False
    padded = False
    """Whether the tags stand on lines of their own. Those line ends belong to neither the reasoning nor the content."""

    @property
    def tags(self) -> tuple[str, ...]:
        return self.think + self.calls

    def with_padding(self, tag: str) -> list[str]:
        return [f"\n{tag}"] * self.padded + [tag]

    def read_call(self, text: Scanner, begin: Begin, write: Sink) -> Reading[bool]:
        """Read one call, write its arguments as JSON, and say whether it was whole."""
        raise NotImplementedError

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        raise NotImplementedError

    def calls_grammar(self, call: str, several: bool) -> str:
        """What follows the opening tag."""
        line = literal("\n")
        return f"{line} ({call} {line}){'+' * several} {literal(self.calls[1])}"

    def write_calls(self, calls: Calls) -> str:
        """Earlier calls as the model itself wrote them, for a template that drops `tool_calls`."""
        raise InputError("This model's chat template has no place for tool calls. Leave them out.")

    def write_reasoning(self, reasoning: str) -> str:
        """What goes before an earlier turn's content, for a template that drops `reasoning_content`."""
        return ""


def written_arguments(call: Mapping[str, Any]) -> str:
    """As JSON. They are a string already if the model's own was cut off or not valid."""
    arguments = call["arguments"]
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


PLAIN = ReplyFormat()
