"""What a tool's JSON schema says about the type of each argument. A schema that says nothing is no error."""

import functools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

Tool = Mapping[str, Any]
Option = dict[str, Any]
"""A schema with no reference or alternatives left at its top."""

_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_CHOICES = ("anyOf", "oneOf", "allOf")

to_json = functools.partial(json.dumps, ensure_ascii=False, allow_nan=False)


class Function(NamedTuple):
    """A tool that a grammar may call. Unless it is `strict`, keywords that cannot be enforced are passed over."""

    name: str
    parameters: dict[str, Any] | None
    strict: bool

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "object"} | (self.parameters or {"additionalProperties": False})


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "object")


def types_of(option: Option) -> list[str]:
    if "const" in option or "enum" in option:
        return list(dict.fromkeys(map(kind_of, values_of(option))))
    implied = ["object"] * ("properties" in option) + ["array"] * ("items" in option)
    named = option.get("type", implied)
    named = [name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)]
    return named + ["null"] * (option.get("nullable") is True)


def values_of(option: Option) -> list[Any]:
    return [option["const"]] if "const" in option else part(option, "enum", list)


def part(option: Option, keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is absent or not of its kind."""
    return option[keyword] if isinstance(option.get(keyword), kind) else kind()


class Schema:
    """The values that any one of `nodes` allows. References point into `root`."""

    def __init__(self, nodes: Sequence[Any], root: Any) -> None:
        self.nodes, self.root = nodes, root

    @functools.cached_property
    def options(self) -> list[Option]:
        followed: set[str] = set()
        return [option for node in self.nodes for option in self._flatten(node, followed)]

    @functools.cached_property
    def types(self) -> set[str]:
        """Where none is named, a value is text unless it is true or false, or plainly has structure."""
        named = {name for option in self.options for name in types_of(option)}
        return named or {"string", "boolean", "array", "object"}

    @functools.cached_property
    def properties(self) -> list[str]:
        return list(dict.fromkeys(key for option in self.options for key in part(option, "properties", dict)))

    @functools.cached_property
    def required(self) -> list[str]:
        """The keys that every kind of object here must have."""
        lists = [part(option, "required", list) for option in self.options if "object" in types_of(option)]
        return [key for key in (lists or [[]])[0] if isinstance(key, str) and all(key in each for each in lists[1:])]

    def member(self, key: str) -> "Schema":
        named = [found[key] for option in self.options if key in (found := part(option, "properties", dict))]
        return Schema(named or [part(option, "additionalProperties", dict) for option in self.options], self.root)

    def item(self, index: int) -> "Schema":
        def node(option: Option) -> Any:
            leading = part(option, "prefixItems", list) or part(option, "items", list)
            return leading[index] if index < len(leading) else option.get("items")

        return Schema(list(map(node, self.options)), self.root)

    def required_nullables(self, present: Collection[str]) -> list[str]:
        """Those of the kinds of object here that have all the keys that are `present`."""
        possible = Schema([each for each in self.options if {*present} <= {*part(each, "properties", dict)}], self.root)
        narrowed = possible if possible.nodes else self
        return [key for key in narrowed.required if "null" in narrowed.member(key).types]

    def _flatten(self, node: Any, followed: set[str]) -> Iterator[Option]:
        """Each reference is followed once, which ends cycles. `allOf` counts as a choice too, which is wider."""
        node = dict(node) if isinstance(node, Mapping) else {}
        if isinstance(reference := node.pop("$ref", None), str):
            inner = [] if reference in followed else [self._follow(reference)]
            followed.add(reference)
        elif keyword := next((each for each in _CHOICES if part(node, each, list)), None):
            inner = node.pop(keyword)
        else:
            yield node
            return
        for each in inner:
            yield from (node | option for option in self._flatten(each, followed))

    def _follow(self, reference: str) -> Any:
        node, (document, *steps) = self.root, unquote(reference).split("/")
        for step in steps:
            children = {str(index): child for index, child in enumerate(node)} if isinstance(node, list) else node
            node = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, Mapping) else None
        return node if document == "#" else None


def argument_schemas(tools: Sequence[Tool]) -> dict[str, Schema]:
    """Each tool's by its name."""
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, Mapping)]
    return {each.get("name"): Schema([each.get("parameters")], each.get("parameters")) for each in functions}
