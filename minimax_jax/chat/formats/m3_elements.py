"""Reading M3's nested tags as JSON. The model sometimes drops a tag, doubles one, or repeats one to write a list."""

from typing import NamedTuple

from minimax_jax.chat.formats.tagged_arguments import Value
from minimax_jax.chat.scanner import Reading, Scanner, Sink
from minimax_jax.structured.schema import Schema, to_json

PREFIX = "]<]minimax[>["
OPEN, CLOSE = PREFIX + "<", PREFIX + "</"
CALL_STARTS = (OPEN + "invoke name=", PREFIX + "invoke name=")
_ITEM = OPEN + "item>"
_DEEPEST = 100


class Element(NamedTuple):
    name: str
    schema: Schema
    parent: "Element | None" = None
    as_list: bool = False

    @property
    def opening(self) -> str:
        return f"{OPEN}{self.name}>"

    @property
    def closing(self) -> str:
        return f"{CLOSE}{self.name}>"

    @property
    def path(self) -> list["Element"]:
        """Itself, and then all that enclose it."""
        return [self, *(self.parent.path if self.parent else ())]

    @property
    def child_names(self) -> list[str]:
        return ["item"] if self.as_list else self.schema.properties

    @property
    def endings(self) -> list[str]:
        """The tags that end it, if its own closing tag is missing."""
        return [*(each.closing for each in self.path[1:]), CLOSE + "tool_call>", *CALL_STARTS]


def read_children(text: Scanner, parent: Element, write: Sink) -> Reading[bool]:
    """Elements, and the closing tag after them. M3 leaves nulls out, so those that the schema requires are put back."""
    keys: list[str] = []
    repeated: dict[str, list[str]] = {}

    def start(key: str) -> None:
        write(", " * bool(keys) + ("" if parent.as_list else f"{to_json(key)}: "))
        keys.append(key)

    def member(key: str) -> Element:
        return Element(key, parent.schema.item(len(keys)) if parent.as_list else parent.schema.member(key), parent)

    write("[" if parent.as_list else "{")
    child, whole = None, True
    while whole and not (yield from _take_end(text, parent, child)):
        opened = yield from text.take_after_space(OPEN)
        bare = None if opened else (yield from _read_unopened(text))
        if (not opened and bare is None) or (key := (yield from _read_name(text, parent))) is None:
            whole = False
        elif bare is not None:
            if whole := key in (parent.child_names or [key]) and key != parent.name:
                child = member(key)
                start(key)
                value = _value(child, write)
                value.add(bare.removeprefix(f"{key}>"))
                value.close()
        elif (yield from _is_one_item(text, child := member(key))):
            items, pieces = repeated.setdefault(key, []), list[str]()
            whole = yield from _read_element(text, child._replace(schema=child.schema.item(len(items))), pieces.append)
            items.append("".join(pieces))
        else:
            start(key)
            whole = yield from _read_element(text, child, write)
    if not whole:
        return False
    nulls = {} if parent.as_list else dict.fromkeys(parent.schema.required_nullables([*keys, *repeated]), "null")
    for key, written in (nulls | {key: f"[{', '.join(items)}]" for key, items in repeated.items()}).items():
        if key in repeated or key not in keys:
            start(key)
            write(written)
    write("]" if parent.as_list else "}")
    return True


def _take_end(text: Scanner, element: Element, last_child: Element | None) -> Reading[bool]:
    """Whether an element has no more children. A closing tag that is misspelled still closes it."""
    while not (yield from text.take_after_space(element.closing)):
        if (yield from text.peek_after_space(*element.endings)):
            return True
        if last_child and (yield from text.take_after_space(last_child.closing)):
            continue
        start = text.position
        if (yield from text.take_after_space(CLOSE)):
            return (yield from text.until(">")) is not None
        outer = element.parent.child_names if element.parent and element.child_names else ()
        siblings = (f"{OPEN}{name}>" for name in outer if name not in element.child_names)
        unclosed = (yield from text.peek_after_space(*siblings)) and not (yield from _find_closing(text, element))
        text.position = start
        return bool(unclosed)
    return True


def _read_name(text: Scanner, parent: Element) -> Reading[str | None]:
    """Only the schema can tell that a name has the tag's own last character in it."""
    awkward = sorted((f"{name}>" for name in parent.child_names if ">" in name), key=len, reverse=True)
    return found[:-1] if (found := (yield from text.take(*awkward))) else (yield from text.until(">"))


def _read_unopened(text: Scanner) -> Reading[str | None]:
    """A value with no opening tag, up to the name in its closing one."""
    yield from text.take_after_space(PREFIX)
    start = text.position
    closed = (yield from text.skip_past(CLOSE, OPEN)) == CLOSE
    return text.text[start : text.position - len(CLOSE)] if closed else None


def _is_one_item(text: Scanner, element: Element) -> Reading[bool]:
    """Whether the tag of a list holds an item in place of the list."""
    if element.schema.types - {"null"} != {"array"} or element.path[1].as_list:
        return False
    start = yield from text.peek_after_space(CLOSE, _ITEM, OPEN, "[", "null" + CLOSE)
    return start is None or (start == OPEN and element.schema.item(0).types - {"null"} == {"object"})


def _read_element(text: Scanner, element: Element, write: Sink) -> Reading[bool]:
    types = element.schema.types - {"null"}
    tag = yield from text.peek_after_space(CLOSE, _ITEM, PREFIX)
    nests = types == {"object"} if tag == CLOSE else tag is not None and bool(types & {"array", "object"})
    if nests and len(element.path) < _DEEPEST:
        as_list = "object" not in types or (tag == _ITEM and "array" in types)
        return (yield from read_children(text, element._replace(as_list=as_list), write))
    value = _value(element, write)
    whole = yield from _read_text(text, element, value.add)
    value.close() if whole else value.leave_open()
    return whole


def _value(element: Element, write: Sink) -> Value:
    """Since nulls are left out, the text "null" is a string wherever it may be one."""
    types = element.schema.types
    return Value(types - {"null"} if "string" in types else types, write)


def _read_text(text: Scanner, element: Element, add: Sink) -> Reading[bool]:
    """Tags are part of the text if its own closing tag follows them. Otherwise it ends where another element begins."""
    begins = text.position
    if (tag := (yield from text.pour(add, element.closing, OPEN))) != OPEN:
        return tag is not None
    start = text.position = text.position - len(OPEN)
    if (yield from _find_closing(text, element)):
        add(_unprefixed(text.text[start : text.position - len(element.closing)]))
        return True
    text.position, parent = start, element.path[1]
    if start == begins and not parent.as_list and (yield from text.take(element.opening)):
        return (yield from _read_text(text, element, add))
    if not (yield from text.peek(*element.endings)) and (yield from text.take(CLOSE)):
        return (yield from text.until(">")) is not None
    siblings = [f"{OPEN}{name}>" for name in parent.child_names] or [OPEN]
    tag = yield from text.skip_past(*element.endings, *siblings)
    text.position -= len(tag or "")
    add(_unprefixed(text.text[start : text.position]))
    return tag is not None


def _find_closing(text: Scanner, element: Element) -> Reading[bool]:
    """Move past the closing tag of an element that is open, if it has one."""
    depth, bounds = 1, [each.closing for each in element.path[1:-1]]
    while depth:
        tag = yield from text.skip_past(element.opening, element.closing, *bounds)
        if tag not in (element.opening, element.closing):
            return False
        depth += 1 if tag == element.opening else -1
    return True


def _unprefixed(markup: str) -> str:
    """The model puts its prefix before a string's own tags too. Only text that quotes a call means to have it."""
    quotes = any(start + name in markup for start in (OPEN, CLOSE) for name in ("invoke", "tool_call"))
    return markup if quotes else markup.replace(OPEN, "<")
