"""From the bare text in a tag, which is neither escaped nor trimmed, to JSON of a type that its schema allows."""

import contextlib
import json

from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.structured.schema import Schema, kind_of, to_json, values_of

_DIGITS = tuple("-0123456789")
_BEGINNINGS = {"integer": _DIGITS, "number": _DIGITS, "boolean": tuple("tfTF"), "array": ("[",), "object": ("{",)}
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


class Value:
    """Text is held back only while it could be something other than a string. Text that fits no type is a string."""

    def __init__(self, types: set[str], write: Sink) -> None:
        self._types, self._write = types, write
        self._held: str | None = ""

    def add(self, text: str) -> None:
        if self._held is None:
            self._write(to_json(text)[1:-1])
            return
        self._held += text
        begun = self._held.strip()
        maybe_null = "null" in self._types and "null".startswith(begun)
        if begun and not maybe_null and not any(begun.startswith(_BEGINNINGS.get(name, ())) for name in self._types):
            self.leave_open()

    def leave_open(self) -> None:
        """Write it as a string that has not ended, which is also how a value that was cut off stays."""
        if self._held is not None:
            self._write(to_json(self._held)[:-1])
        self._held = None

    def close(self) -> None:
        self._write('"' if self._held is None else _typed(self._held, self._types))


def _typed(text: str, types: set[str]) -> str:
    if not text:
        return next((empty for name, empty in _EMPTY.items() if name in types), '""')
    spelled = text.strip()
    if "string" not in types and spelled.lower() in ("true", "false"):
        spelled = spelled.lower()
    if "string" not in types or spelled == text:
        with contextlib.suppress(ValueError, RecursionError):
            kind = kind_of(value := json.loads(spelled))
            kinds = {"integer", "number"} if kind == "integer" or (kind == "number" and value % 1 == 0) else {kind}
            if kinds & types - {"string"}:
                return to_json(value)
    return to_json(text)


def fits(text: str, schema: Schema) -> bool:
    """Whether the text is of a type that the schema allows, and is one of its values if it lists them."""
    listed = [values_of(option) for option in schema.options] or [[]]
    if "string" in schema.types and not all(listed):
        return True
    value = json.loads(_typed(text, schema.types))
    return any(value in values for values in listed) if all(listed) else not isinstance(value, str)


def read_name(text: Scanner) -> Reading[str | None]:
    """The value of a tag's one attribute. Within quotes it may have the tag's own last character."""
    start = text.position
    if (yield from text.take('"')) and (yield from text.skip_past('">', '"', "\n")) == '">':
        return text.text[start + 1 : text.position - 2]
    text.position = start
    name = yield from text.until(">")
    return name and name.strip().strip("\"'")
