"""M3 writes arguments as nested tags round bare text, down to scalars, with a special token before every tag."""

from typing import Any

from minimax_jax.chat.formats.base import Begin, ReplyFormat
from minimax_jax.chat.formats.m3_elements import CALL_STARTS, CLOSE, OPEN, PREFIX, Element, read_children
from minimax_jax.chat.formats.tagged_arguments import read_name
from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.structured.lark import Grammar, escape, literal
from minimax_jax.structured.schema import Function, Option, Schema, part
from minimax_jax.structured.tags import TaggedArguments, repeats

_COUNTS = ("minItems", "maxItems")


class M3Format(ReplyFormat):
    name = "M3"
    signs = (PREFIX, "<mm:think>")
    think = ("<mm:think>", "</mm:think>")
    calls = (PREFIX + "<tool_call>", PREFIX + "</tool_call>")
    call_starts, tagged_calls = CALL_STARTS, True

    def read_call(self, text: Scanner, begin: Begin, write: Sink) -> Reading[bool]:
        """`<invoke name="add"><a>1</a><xs><item>2</item></xs></invoke>`, with `PREFIX` before every tag."""
        if not (yield from text.take_after_space(*CALL_STARTS)) or not (name := (yield from read_name(text))):
            return False
        call = Element("invoke", begin(name))
        whole = yield from read_children(text, call, write)
        if whole:
            yield from text.take_after_space(call.closing)
        return whole

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        opening = literal(f'{OPEN}invoke name="{function.name}">')
        return f"{opening} {_Elements(grammar, function).arguments()} {literal(CLOSE + 'invoke>')}"


class _Elements(TaggedArguments):
    reserved, omits_nulls = PREFIX, True

    def tags(self, key: str) -> tuple[str, str]:
        return f"{escape(OPEN)}{key}>", f"{escape(CLOSE)}{key}>"

    def other_values(self, option: Option, kind: str, root: Any, closing: str) -> list[str]:
        if kind == "object":
            return [f"{self.members(option, root)} /{closing}/"]
        if kind == "array":
            self.check(option)
            nodes = *part(option, "prefixItems", list), option.get("items")
            *leading, item = (self.element("item", Schema([node], root), with_null=True) for node in nodes)
            counts = {name: part(option, name, int) for name in _COUNTS if name in option}
            left = {name: max(count - len(leading), 0) for name, count in counts.items()}
            more = left.get("maxItems") != 0 and option.get("items") is not False
            return [f"{' '.join(leading)} {f'({item}){repeats(left, *_COUNTS)}' * more} /{closing}/"]
        return super().other_values(option, kind, root, closing)


M3 = M3Format()
