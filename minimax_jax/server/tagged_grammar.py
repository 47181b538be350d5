"""The grammar of one tool call in M2's or M3's tags. Arguments come in the order of the schema."""

import json
from typing import Any

from minimax_jax.chat.formats import M3, ReplyFormat
from minimax_jax.chat.schema import Option, Schema, kind_of, part, types_of, values_of
from minimax_jax.chat.tagged_calls import M3_PREFIX
from minimax_jax.chat.values import to_json
from minimax_jax.errors import InputError
from minimax_jax.server.lark import Grammar, either, escape, literal
from minimax_jax.server.protocol import Function, Json

_ANY_KEY = r"[\w.\-]+"
# Where a value is JSON, llguidance enforces many of these. On bare text and on tags, nothing does.
_UNENFORCED = {"pattern", "format", "not", "if", "contains", "prefixItems", "uniqueItems", "unevaluatedItems"}
_UNENFORCED |= {"patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"}
_UNENFORCED |= {"dependentRequired", "dependentSchemas", "dependencies"}


def tagged_call(grammar: Grammar, format: ReplyFormat, function: Function, parameters: Json) -> str:
    tags, schema = _Tags(grammar, function, nested=format is M3), Schema([parameters], parameters)
    if function.strict and _intersects(parameters):
        raise tags.refusal("allOf")
    members = either(tags.members(option, schema.root) for option in schema.options or [{}])
    opening, closing = f'{tags.prefix}<invoke name="{function.name}">{tags.gap}', f"{tags.prefix}</invoke>"
    return f"{literal(opening)} {members} {literal(closing)}"


class _Tags:
    """M3's values are `nested` tags, down to scalars. M2's are JSON, apart from strings at the top."""

    def __init__(self, grammar: Grammar, function: Function, nested: bool) -> None:
        self.prefix, self.gap = (M3_PREFIX, "") if nested else ("", "\n")
        self._grammar, self._function, self._nested = grammar, function, nested
        self._known: dict[str, str] = {}

    def refusal(self, keyword: str) -> InputError:
        return InputError(
            f"The tool {self._function.name} is strict, but {keyword} cannot be enforced in this model's format for "
            "tool calls. Leave out the keyword, or strict."
        )

    def members(self, option: Option, root: Any) -> str:
        self._check(option)
        schema, required = Schema([option], root), part(option, "required", list)
        elements = []
        for key in dict.fromkeys([*part(option, "properties", dict), *map(str, required)]):
            member = schema.member(key)
            # M3 writes a null by leaving it out.
            optional = key not in required or (self._nested and "null" in member.types)
            elements.append(f"({self._element(escape(key), member, with_null=not self._nested)}){'?' * optional}")
        if "properties" not in option and option.get("additionalProperties") is not False:
            elements.append(f"({self._element(_ANY_KEY, schema.member(''), with_null=not self._nested)})*")
        return " ".join(elements) or '""'

    def _element(self, key: str, schema: Schema, with_null: bool) -> str:
        prefix, closing = escape(self.prefix), escape("</parameter>")
        opening = escape('<parameter name="') + key + escape('">')
        if self._nested:
            opening, closing = f"{prefix}<{key}>", f"{prefix}{escape('</')}{key}>"
        identity = json.dumps([schema.nodes, closing, with_null])
        if identity not in self._known:
            name = self._known[identity] = self._grammar.name()
            choices = [
                choice
                for option in schema.options or [{}]
                for kind in types_of(option) or Schema([], None).types
                for choice in self._values(option, kind, schema.root, closing)
                if with_null or kind != "null" or schema.types == {"null"}
            ]
            self._grammar.define(name, either(choices or [f"/{closing}/"]))
        return f"/{opening}/ {self._known[identity]}" + f" {literal(self.gap)}" * bool(self.gap)

    def _values(self, option: Option, kind: str, root: Any, closing: str) -> list[str]:
        """The ways to write a value of one kind, each with its closing tag."""
        if listed := [value for value in values_of(option) if kind_of(value) == kind]:
            return [f"/{escape(value if kind == 'string' else to_json(value))}{closing}/" for value in listed]
        if kind == "string":
            self._check(option)
            text = f"(?s:.){_count(option, 'minLength', 'maxLength')}"
            return [self._grammar.text_until(closing, escape(self.prefix) or closing, text)]
        if self._nested and kind == "object":
            return [f"{self.members(option, root)} /{closing}/"]
        if self._nested and kind == "array":
            self._check(option)
            item = self._element("item", Schema([option.get("items")], root), with_null=True)
            return [f"({item}){_count(option, 'minItems', 'maxItems')} /{closing}/"] * (option.get("maxItems") != 0)
        value = self._grammar.json(option | {"type": kind}, root, lenient=not self._function.strict)
        return [f"{value} /{closing}/"]

    def _check(self, option: Option) -> None:
        if self._function.strict and (found := sorted(_UNENFORCED & option.keys())):
            raise self.refusal(found[0])


def _count(option: Option, least: str, most: str) -> str:
    return f"{{{part(option, least, int)},{part(option, most, int) if most in option else ''}}}"


def _intersects(node: Any) -> bool:
    """Whether a value anywhere has to meet several schemas at once."""
    if isinstance(node, dict):
        return len(part(node, "allOf", list)) > 1 or any(map(_intersects, node.values()))
    return isinstance(node, list) and any(map(_intersects, node))
