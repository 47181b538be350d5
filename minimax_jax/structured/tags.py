"""The grammar of a call's arguments as bare text in tags. They come in the order of the schema."""

import json
from typing import Any

from minimax_jax.errors import InputError
from minimax_jax.structured.lark import Grammar, either, escape, literal
from minimax_jax.structured.schema import Function, Option, Schema, kind_of, part, to_json, types_of, values_of
from minimax_jax.structured.strings import expressions

_ANY_KEY = r"[\w.\-]+"
# Where a value is JSON, llguidance enforces many of these. On bare text and on tags, nothing does.
_UNENFORCED = {"not", "if", "contains", "uniqueItems", "unevaluatedItems"}
_UNENFORCED |= {"patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"}
_UNENFORCED |= {"dependentRequired", "dependentSchemas", "dependencies"}


class TaggedArguments:
    """Strings are bare and other values are JSON. A reply format spells the tags, and may nest them."""

    gap = ""
    """What follows each element."""
    reserved = ""
    """Text that no string may hold. By default that is its own closing tag."""
    omits_nulls = False

    def __init__(self, grammar: Grammar, function: Function) -> None:
        self._grammar, self._function = grammar, function
        self._known: dict[str, str] = {}

    def tags(self, key: str) -> tuple[str, str]:
        """An element's opening and closing tags. They and the key are regular expressions."""
        raise NotImplementedError

    def arguments(self) -> str:
        root = self._function.schema
        if self._function.strict and _intersects(root):
            raise self.refusal("allOf")
        return either(self.members(option, root) for option in Schema([root], root).options or [{}])

    def refusal(self, keyword: str) -> InputError:
        return InputError(
            f"The tool {self._function.name} is strict, but {keyword} cannot be enforced in this model's format for "
            "tool calls. Leave out the keyword, or strict."
        )

    def members(self, option: Option, root: Any) -> str:
        self.check(option)
        schema, required = Schema([option], root), part(option, "required", list)
        elements = []
        for key in dict.fromkeys([*part(option, "properties", dict), *map(str, required)]):
            member = schema.member(key)
            optional = key not in required or (self.omits_nulls and "null" in member.types)
            elements.append(f"({self.element(escape(key), member, with_null=not self.omits_nulls)}){'?' * optional}")
        if "properties" not in option and option.get("additionalProperties") is not False:
            elements.append(f"({self.element(_ANY_KEY, schema.member(''), with_null=not self.omits_nulls)})*")
        return " ".join(elements) or '""'

    def element(self, key: str, schema: Schema, with_null: bool) -> str:
        opening, closing = self.tags(key)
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
            self.check(option)
            length = f"(?s:.){repeats(option, 'minLength', 'maxLength')}"
            matching = [length, *expressions(option, with_pattern=self._function.strict)]
            return [self._grammar.text_until(closing, escape(self.reserved) or closing, matching)]
        return self.other_values(option, kind, root, closing)

    def other_values(self, option: Option, kind: str, root: Any, closing: str) -> list[str]:
        value = self._grammar.json(option | {"type": kind}, root, lenient=not self._function.strict)
        return [f"{value} /{closing}/"]

    def check(self, option: Option) -> None:
        if self._function.strict and (found := sorted(_UNENFORCED & option.keys())):
            raise self.refusal(found[0])


def repeats(option: Option, least: str, most: str) -> str:
    return f"{{{part(option, least, int)},{part(option, most, int) if most in option else ''}}}"


def _intersects(node: Any) -> bool:
    """Whether a value anywhere has to meet several schemas at once."""
    if isinstance(node, dict):
        return len(part(node, "allOf", list)) > 1 or any(map(_intersects, node.values()))
    return isinstance(node, list) and any(map(_intersects, node))
