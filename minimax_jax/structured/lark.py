"""Writing a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable
from typing import Any

ANY = "(?s:.*)"
# llguidance sees at once that the opposite of this is empty. For `ANY`, which is only valid UTF-8, it would search
# every length that a string may have, and run out of memory.
_ANY_BYTES = r"(~/[^\s\S]/)"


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

    def text_until(self, end: str, without: str | None = None, text: str = ANY) -> str:
        """Text up to and with the first match of `end`. All three arguments are regular expressions."""
        body = f"(/{text}/ & ~(/{ANY}{without}/ {_ANY_BYTES})) /{end}/" if without else f"/{text}{end}/"
        return self.define(self.name(), body, "[lazy]")

    def json(self, schema: dict[str, Any], root: Any = None, *, lenient: bool = False) -> str:
        """JSON on one line, as the templates write it, so that a model cannot fill its reply with white space.

        With `root`, references point into that. `lenient` passes over the keywords that llguidance cannot enforce.
        """
        if root is not None and '"$ref"' in json.dumps(schema):
            nested = json.dumps(schema | {"$defs": {"root": root}})
            schema = json.loads(nested.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        options = spacing | {"lenient": lenient, "coerce_one_of": lenient}
        return self.define(self.name(), f"%json {json.dumps(schema | {'x-guidance': options})}")

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules.values()])
