"""Writing a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from minimax_jax.config.sampling import StructuredOutputsParams
from minimax_jax.errors import InputError
from minimax_jax.structured.schema import part
from minimax_jax.structured.strings import ANY, FORMATS, whole

# llguidance sees at once that the opposite of this is empty. For `ANY`, which is only valid UTF-8, it would search
# every length that a string may have, and run out of memory.
_ANY_BYTES = r"(~/[^\s\S]/)"
_DATA, _BY_NAME = ("const", "enum", "default", "examples"), ("properties", "patternProperties", "$defs", "definitions")


def escape(text: str) -> str:
    """A regular expression for just this text."""
    return "".join(each if each.isalnum() and each.isascii() else f"\\x{{{ord(each):x}}}" for each in text)


def literal(text: str) -> str:
    return f"/{escape(text)}/"


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class Grammar:
    def __init__(self) -> None:
        self._rules: dict[str, str] = {}

    def name(self) -> str:
        """For a rule whose body is yet to come, and may refer to it."""
        self._rules[name := f"rule_{len(self._rules)}"] = ""
        return name

    def define(self, name: str, body: str, options: str = "") -> str:
        self._rules[name] = f"{name}{options}: {body}"
        return name

    def text_until(self, end: str, without: str | None = None, matching: Sequence[str] = (ANY,)) -> str:
        """Text up to and with the first match of `end`. All the arguments are regular expressions."""
        conditions = [f"/{each}/" for each in matching] + [f"~(/{ANY}{without}/ {_ANY_BYTES})"] * bool(without)
        return self.define(self.name(), f"({' & '.join(conditions)}) /{end}/", "[lazy]")

    def answer(self, wanted: StructuredOutputsParams) -> str:
        if wanted.choice:
            return either(map(literal, wanted.choice))
        if wanted.regex is not None:
            return f"/{whole(wanted.regex)}/"
        try:
            if wanted.grammar is not None:
                from llguidance.gbnf_to_lark import any_to_lark

                return self.define(self.name(), f"%lark {{\n{any_to_lark(wanted.grammar)}\n}}")
            schema = {"type": "object"} if wanted.json is None else wanted.json
            return self.json({**(json.loads(schema) if isinstance(schema, str) else schema)})
        except RecursionError:
            raise
        except Exception as error:  # The reader of GBNF raises nothing more specific.
            raise InputError(f"structured_outputs cannot be read: {error!s:.300}") from error

    def json(self, schema: dict[str, Any], root: Any = None, *, lenient: bool = False) -> str:
        """JSON on one line, as the templates write it, so that a model cannot fill its reply with white space.

        With `root`, references point into that. `lenient` passes over the keywords that llguidance cannot enforce.
        """
        if root is not None and '"$ref"' in json.dumps(schema):
            nested = json.dumps(schema | {"$defs": {"root": root}})
            schema = json.loads(nested.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        options = spacing | {"lenient": lenient, "coerce_one_of": lenient}
        return self.define(self.name(), f"%json {json.dumps(_enforceable(schema) | {'x-guidance': options})}")

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules.values()])


def _enforceable(node: Any, named: bool = False) -> Any:
    """The same schema, with what pydantic writes put as llguidance takes it. If `named`, the keys are no keywords."""
    if isinstance(node, list):
        return list(map(_enforceable, node))
    if not isinstance(node, dict):
        return node
    if named:
        return {key: _enforceable(value) for key, value in node.items()}
    node = {key: value if key in _DATA else _enforceable(value, key in _BY_NAME) for key, value in node.items()}
    if "discriminator" in node and "oneOf" in node:  # At most one branch can hold.
        node["anyOf"], _ = node.pop("oneOf"), node.pop("discriminator")
    if (name := str(node.pop("format", None))) in FORMATS:
        node["allOf"] = [*part(node, "allOf", list), {"pattern": f"^({FORMATS[name]})$"}]
    return node
