"""JSON Schema's `pattern` and `format`, as regular expressions for a whole string in llguidance's dialect."""

import re
from typing import Any

ANY = "(?s:.*)"

_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DATE = rf"((\d\d\d[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)-{_MONTH_AND_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_HEX, _BYTE = "[0-9a-fA-F]", r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _ipv6() -> str:
    def groups(most: int) -> str:
        return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""

    shortened = (f"{groups(before)}::{groups(7 - before)}" for before in range(8))
    return "|".join([f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}", *shortened])


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS})",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "hostname": _HOST,
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}\.{_HOST}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%{_HEX}{_HEX})+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": _ipv6(),
}
"""Any other format, such as pydantic's "path", only describes its string."""

_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)


def whole(pattern: str, outside: str = "") -> str:
    """The texts that match. `outside` is what may lie beyond a match, at an end where it has no anchor."""
    from llguidance import regex_to_lark

    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        branches.append([]) if piece == "|" and not depth else branches[-1].append(piece)

    def anchored(pieces: list[str]) -> str:
        begins, ends = pieces[:1] in (["^"], ["\\A"]), pieces[-1:] in (["$"], ["\\z"], ["\\Z"])
        inside = regex_to_lark("".join(pieces[begins : len(pieces) - ends]), "dw")
        return f"{outside * (not begins)}({inside}){outside * (not ends)}"

    return f"({'|'.join(map(anchored, branches))})"


def expressions(option: dict[str, Any], *, with_pattern: bool) -> list[str]:
    """Those that a string with this schema must match."""
    found = [whole(FORMATS[name])] if (name := str(option.get("format"))) in FORMATS else []
    return found + ([whole(option["pattern"], ANY)] if with_pattern and isinstance(option.get("pattern"), str) else [])
