"""Where the values of an M2 call end, when they hold tags or lack them.

M2 escapes nothing, so a tag may be structure or may be text. A beam search tries both at each tag, and takes the
reading with the fewest faults. A tag left unmatched within a value weighs least, so a well-formed call that meets its
schema keeps its values as they were written.
"""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from minimax_jax.chat.formats.tagged_arguments import fits
from minimax_jax.structured.schema import Schema

_ODDITY, _FAULT, _CUT_OFF = 2, 4, 5
_BEAM, _LOOK_AHEAD = 16, 64

_TAG = re.compile(r"<(?P<closes>/?)(?P<name>parameter|invoke|minimax:tool_call)(?:>| name=)")
_CLOSINGS = r"(?P<closings>(?:</parameter>\s*){0,2})"
_NEXT_VALUE = re.compile(_CLOSINGS + r'<parameter name=(?:"(?P<key>[^"\n]*)"|(?P<bare>[^>\n]*))>')
_END_OF_CALL = re.compile(
    _CLOSINGS + r"(?:(?P<ends>(?:</invoke>\s*){1,2})|(?<=[>\n])(?=<invoke name=|</minimax:tool_call>))"
)
_CLEAN_AFTERWARDS = re.compile(r"(?:</minimax:tool_call>\s*)*(?:\Z|<invoke name=|<minimax:tool_call>)")


class Recovered(NamedTuple):
    cost: int
    values: tuple[tuple[str, int, int], ...]
    """Each one's key, start and end."""
    end: int | None
    """Of the call, or None if it was cut off within the last value."""


@dataclass
class _Tally:
    """Weighs the tags of a text that do not pair up."""

    cost: int = 0
    unclosed: Counter[str] = field(default_factory=Counter)

    def add(self, tag: re.Match[str]) -> None:
        if tag["closes"] and not self.unclosed[tag["name"]]:
            self.cost += _ODDITY
        else:
            self.unclosed[tag["name"]] += -1 if tag["closes"] else 1

    @property
    def total(self) -> int:
        return self.cost + _ODDITY * self.unclosed.total()


class _Hypothesis(NamedTuple):
    """One way to have reached the value of the last of `keys`, which began at `start`."""

    keys: tuple[str, ...]
    start: int
    values: tuple[tuple[str, int, int], ...]
    tally: _Tally


def recover(text: str, start: int, keys: list[str], schema: Schema) -> Recovered:
    """Read the rest of a call in a whole reply, from the value of the last of `keys`, which begins at `start`."""
    beam, found = [_Hypothesis(tuple(keys), start, (), _Tally())], list[Recovered]()

    def missing(seen: tuple[str, ...]) -> int:
        return _FAULT * len(set(schema.required) - set(seen))

    for tag in _TAG.finditer(text, start):
        following = _NEXT_VALUE.match(text, tag.start())
        boundary = following or _END_OF_CALL.match(text, tag.start())
        for each in [each for each in beam if each.start <= tag.start()]:
            if boundary:
                closings = boundary["closings"].count("<")
                end = max(tag.start() - (not closings and text[tag.start() - 1] == "\n"), each.start)
                values = (*each.values, (each.keys[-1], each.start, end))
                cost = each.tally.total + _FAULT * (closings != 1)
                cost += _FAULT * (not fits(text[each.start : end], schema.member(each.keys[-1])))
                if following:
                    key = following["key"] if following["bare"] is None else following["bare"].strip(" '")
                    expected = key in schema.properties and key not in each.keys
                    cost += _ODDITY * (not expected)
                    beam.append(_Hypothesis((*each.keys, key), following.end(), values, _Tally(cost)))
                    each.tally.cost += _FAULT * (closings == 1 and expected)
                else:
                    found.append(Recovered(cost + missing(each.keys) + _ending(boundary), values, boundary.end()))
            each.tally.add(tag)
        found = sorted(found, key=lambda each: each.cost)[:1]
        beam = sorted(beam, key=lambda each: each.tally.cost)[:_BEAM]
        if found and found[0].cost <= beam[0].tally.cost:
            return found[0]
    for each in beam:
        values = (*each.values, (each.keys[-1], each.start, len(text)))
        found.append(Recovered(each.tally.total + missing(each.keys) + _CUT_OFF, values, None))
    return min(found, key=lambda each: each.cost)


def _ending(end: re.Match[str]) -> int:
    """The cost of a call's own closing tag, and of whatever would be left over after it."""
    cost = _FAULT * ((end["ends"] or "").count("<") != 1)
    if _CLEAN_AFTERWARDS.match(end.string, end.end()):
        return cost
    left = _Tally(_FAULT, Counter())
    start = end.end() + len("</minimax:tool_call>") * end.string.startswith("</minimax:tool_call>", end.end())
    for tag in itertools.islice(_TAG.finditer(end.string, start), _LOOK_AHEAD):
        left.add(tag)
    return cost + left.total
