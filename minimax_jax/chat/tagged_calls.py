"""Tool calls written as tags round untyped text, as M2 and M3 write them. That text is not escaped or trimmed."""

from minimax_jax.chat.json_calls import Begin
from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.chat.schema import Schema
from minimax_jax.chat.values import Value, to_json

M3_PREFIX = "]<]minimax[>["
_OPEN, _CLOSE, _ITEM = (M3_PREFIX + tag for tag in ("<", "</", "<item>"))
_PARAMETER, _END_PARAMETER, _END_INVOKE = "<parameter name=", "</parameter>", "</invoke>"
_DEEPEST = 100


def read_m2_call(text: Scanner, begin: Begin, write: Sink) -> Reading[bool]:
    """`<invoke name="add"><parameter name="a">1</parameter></invoke>`, with lists and objects as JSON."""
    if not (yield from text.take_after_space("<invoke name=")) or not (name := (yield from _read_name(text))):
        return False
    schema, separator = begin(name), ""
    write("{")
    following = yield from text.take_after_space(_PARAMETER, _END_INVOKE)
    while following == _PARAMETER and (key := (yield from _read_name(text))) is not None:
        write(f"{separator}{to_json(key)}: ")
        value, separator = Value(schema.member(key).types, write), ", "
        # A closing tag that no other tag follows is part of the value.
        while (yield from text.pour(value.add, _END_PARAMETER)):
            if following := (yield from text.take_after_space(_PARAMETER, _END_INVOKE)):
                value.close()
                break
            value.add(_END_PARAMETER)
        else:
            value.leave_open()
            return False
    write("}" if following == _END_INVOKE else "")
    return following == _END_INVOKE


def read_m3_call(text: Scanner, begin: Begin, write: Sink) -> Reading[bool]:
    """`<invoke name="add"><a>1</a><xs><item>2</item></xs></invoke>`, with `M3_PREFIX` before every tag."""
    if not (yield from text.take_after_space(_OPEN + "invoke name=")) or not (name := (yield from _read_name(text))):
        return False
    return (yield from _read_children(text, begin(name), write, depth=0, as_list=False))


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


def _read_name(text: Scanner) -> Reading[str | None]:
    name = yield from text.until(">")
    return name and name.strip().strip("\"'")
