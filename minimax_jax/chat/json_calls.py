"""Tool calls whose arguments are JSON, as Text-01 and M1 write them. That JSON is passed on as it stands."""

import json
from collections.abc import Callable

from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.chat.schema import Schema

Begin = Callable[[str], Schema]
"""Announces a call by its name, and returns the schema of its arguments."""


def read_typescript_call(text: Scanner, begin: Begin, write: Sink) -> Reading[bool]:
    """`functions.add({"a": 1})`. Like every reader of a call, it says whether the call was whole."""
    if not (yield from text.take_after_space("functions.")) or not (name := (yield from text.until("("))):
        return False
    begin(name.strip())
    if (yield from text.take_after_space(")")):
        write("{}")
        return True
    return (yield from _read_arguments(text, write)) and bool((yield from text.take_after_space(")")))


def read_json_call(text: Scanner, begin: Begin, write: Sink) -> Reading[bool]:
    """`{"name": "add", "arguments": {"a": 1}}`. Arguments that come first wait for the name."""
    named, seen = False, False
    early: list[str] = []
    while (yield from text.take_after_space("," if named or seen else "{")):
        key = yield from _read_string(text)
        if not (yield from text.take_after_space(":")):
            return False
        if key == "name" and not named and (name := (yield from _read_string(text))):
            begin(name)
            write("".join(early))
            named = True
        elif key == "arguments" and not seen and (yield from _read_arguments(text, write if named else early.append)):
            seen = True
        else:
            return False
    if not named or not (yield from text.take_after_space("}")):
        return False
    write("" if seen else "{}")
    return True


def _read_arguments(text: Scanner, write: Sink) -> Reading[bool]:
    """An object, or a string that holds one."""
    if not (yield from text.take_after_space("{")):
        quoted = yield from _read_string(text)
        write(quoted or "")
        return quoted is not None
    write("{")
    depth = 1
    while depth:
        if (marker := (yield from text.pour(write, "{", "}", '"'))) is None:
            return False
        write(marker)
        depth += {"{": 1, "}": -1}.get(marker, 0)
        if marker == '"' and not (yield from _finish_string(text, write)):
            return False
    return True


def _read_string(text: Scanner) -> Reading[str | None]:
    start, pieces = text.position, ['"']
    if (yield from text.take_after_space('"')) and (yield from _finish_string(text, pieces.append)):
        try:
            return json.loads("".join(pieces))
        except ValueError:
            pass
    text.position = start
    return None


def _finish_string(text: Scanner, write: Sink) -> Reading[bool]:
    while marker := (yield from text.pour(write, "\\\\", '\\"', '"')):
        write(marker)
        if marker == '"':
            return True
    return False
