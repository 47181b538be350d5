"""Reading arguments that are written as JSON, for any format that does so. That JSON is passed on as it stands."""

import json

from minimax_jax.chat.scanner import Reading, Scanner, Sink


def read_arguments(text: Scanner, write: Sink) -> Reading[bool]:
    """An object, or a string that holds one."""
    if not (yield from text.take_after_space("{")):
        quoted = yield from read_string(text)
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


def read_string(text: Scanner) -> Reading[str | None]:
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
