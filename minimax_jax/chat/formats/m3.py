"""M3 writes arguments as nested tags round bare text, down to scalars, with a special token before every tag."""

from collections.abc import Mapping
from typing import Any

from minimax_jax.chat.formats.base import Begin, ReplyFormat
from minimax_jax.chat.formats.tagged_arguments import Value, read_name
from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.errors import check_choice
from minimax_jax.structured.lark import Grammar, escape, literal
from minimax_jax.structured.schema import Function, Option, Schema, to_json
from minimax_jax.structured.tags import TaggedArguments, repeats

M3_PREFIX = "]<]minimax[>["
_OPEN, _CLOSE, _ITEM = (M3_PREFIX + tag for tag in ("<", "</", "<item>"))
_DEEPEST = 100


class M3Format(ReplyFormat):
    name = "M3"
    signs = (M3_PREFIX, "<mm:think>")
    think = ("<mm:think>", "</mm:think>")
    calls = (M3_PREFIX + "<tool_call>", M3_PREFIX + "</tool_call>")

    def read_call(self, text: Scanner, begin: Begin, write: Sink) -> Reading[bool]:
        """`<invoke name="add"><a>1</a><xs><item>2</item></xs></invoke>`, with `M3_PREFIX` before every tag."""
        if not (yield from text.take_after_space(_OPEN + "invoke name=")) or not (name := (yield from read_name(text))):
            return False
        return (yield from _read_children(text, begin(name), write, depth=0, as_list=False))

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        opening = literal(f'{_OPEN}invoke name="{function.name}">')
        return f"{opening} {_Elements(grammar, function).arguments()} {literal(_CLOSE + 'invoke>')}"

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        if "thinking_mode" in variables:
            check_choice("thinking_mode", variables["thinking_mode"], ("enabled", "disabled", "adaptive"))


class _Elements(TaggedArguments):
    reserved, omits_nulls = M3_PREFIX, True

    def tags(self, key: str) -> tuple[str, str]:
        return f"{escape(_OPEN)}{key}>", f"{escape(_CLOSE)}{key}>"

    def other_values(self, option: Option, kind: str, root: Any, closing: str) -> list[str]:
        if kind == "object":
            return [f"{self.members(option, root)} /{closing}/"]
        if kind == "array":
            self.check(option)
            item = self.element("item", Schema([option.get("items")], root), with_null=True)
            return [f"({item}){repeats(option, 'minItems', 'maxItems')} /{closing}/"] * (option.get("maxItems") != 0)
        return super().other_values(option, kind, root, closing)


def _read_children(text: Scanner, schema: Schema, write: Sink, depth: int, as_list: bool) -> Reading[bool]:
    """Elements, and the closing tag after them. M3 leaves nulls out, so those that the schema requires are put back."""
    keys: list[str] = []

    def start(key: str) -> None:
        write(", " * bool(keys) + ("" if as_list else f"{to_json(key)}: "))
        keys.append(key)

    write("[" if as_list else "{")
    while (tag := (yield from text.take_after_space(_CLOSE, _OPEN))) == _OPEN:
        if (key := (yield from text.until(">"))) is None:
            return False
        inner = schema.item(len(keys)) if as_list else schema.member(key)
        start(key)
        if not (yield from _read_element(text, inner, write, depth + 1)):
            return False
    if tag is None or (yield from text.until(">")) is None:
        return False
    for key in () if as_list else schema.required_nullables():
        if key not in keys:
            start(key)
            write("null")
    write("]" if as_list else "}")
    return True


def _read_element(text: Scanner, schema: Schema, write: Sink, depth: int) -> Reading[bool]:
    start = text.position
    tag = yield from text.take_after_space(_CLOSE, _ITEM, _OPEN)
    text.position = start
    empty_object = tag == _CLOSE and schema.types - {"null"} == {"object"}
    if (empty_object or tag not in (None, _CLOSE)) and depth < _DEEPEST:
        as_list = tag == _ITEM and ("array" in schema.types or "object" not in schema.types)
        return (yield from _read_children(text, schema, write, depth, as_list))
    # Since nulls are left out, the text "null" is a string wherever it may be one.
    value = Value(schema.types - {"null"} if "string" in schema.types else schema.types, write)
    whole = (yield from text.pour(value.add, _CLOSE)) is not None and (yield from text.until(">")) is not None
    value.close() if whole else value.leave_open()
    return whole


M3 = M3Format()
