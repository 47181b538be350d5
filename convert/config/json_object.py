"""Typed access to the settings in a JSON file, with errors that name the file and the key."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from convert.errors import CheckpointError

T = TypeVar("T")


class JsonObject:
    """One JSON object. Null counts as absent, and a setting with no default is required."""

    def __init__(self, values: Mapping[str, Any], file: str, prefix: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._file = file
        self._prefix = prefix
        self._origins: dict[str, JsonObject] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def require(self, key: str) -> None:
        if key not in self:
            raise CheckpointError(f"{self._file} has no {self._prefix}{key}. Add it, or restore the original file.")

    def get(self, key: str, default: Any = None) -> Any:
        if default is None:
            self.require(key)
        return self._values.get(key, default)

    def section(self, key: str) -> "JsonObject":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.invalid(key, "must be an object")
        origin = self._origins.get(key, self)
        return JsonObject(value, origin._file, f"{origin._prefix}{key}.")

    def sections(self, key: str) -> list["JsonObject"]:
        values = self.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, Mapping) for value in values):
            raise self.invalid(key, "must be a list of objects")
        return [JsonObject(value, self._file, f"{self._prefix}{key}[{at}].") for at, value in enumerate(values)]

    def strings(self, key: str) -> list[str]:
        values = self.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise self.invalid(key, "must be a list of strings")
        return values

    def joined(self, other: "JsonObject", must_agree: Iterable[str]) -> "JsonObject":
        """With the settings that only `other` has."""
        for key in must_agree:
            if key in self and key in other:
                agreed({each.describe(key): each.get(key) for each in (self, other)})
        first = self or other
        both = JsonObject(other._values | self._values, first._file, first._prefix)
        both._origins = {key: other for key in other if key not in self}
        return both

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        value = self.get(key, default)
        if not is_whole(value, minimum):
            raise self.invalid(key, f"must be a whole number of at least {minimum}")
        return int(value)

    def number(
        self, key: str, default: float | None = None, *, low: float = -math.inf, high: float = math.inf
    ) -> float:
        value = self.get(key, default)
        if not _is_number(value):
            raise self.invalid(key, "must be a finite number")
        if not low <= value <= high:
            raise self.invalid(key, f"must be at least {low}" if value < low else f"must be at most {high}")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.number(key, default)
        if value <= 0:
            raise self.invalid(key, "must be above 0")
        return value

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "must be true or false")
        return value

    def only(self, key: str, *supported: Any) -> None:
        """Refuses a setting unless it is absent or has one of the values that are implemented."""
        if key in self and self._values[key] not in supported:
            choices = " or ".join(json.dumps(value) for value in supported) or "null"
            raise CheckpointError(
                f"{self.describe(key)}, which is not supported. Use a checkpoint in which it is {choices}."
            )

    def invalid(self, key: str, requirement: str) -> CheckpointError:
        return CheckpointError(f"{self.describe(key)}, but it {requirement}. Correct it, or restore the original file.")

    def describe(self, key: str) -> str:
        value = json.dumps(self._values.get(key), default=repr)
        origin = self._origins.get(key, self)
        return f"{origin._file} sets {origin._prefix}{key} to {value if len(value) <= 100 else value[:100] + '...'}"


def read_schedule(
    settings: JsonObject, key: str, meanings: Mapping[Any, T], num_layers: int
) -> dict[str, tuple[T, ...]]:
    """What each layer's entry means, as one spelling for `agreed` to compare. Empty if the key is absent."""
    if key not in settings:
        return {}
    entries, allowed = settings.get(key), list(meanings)
    if not isinstance(entries, list) or len(entries) != num_layers:
        raise settings.invalid(key, f"must have one entry for each of num_hidden_layers ({num_layers})")
    for entry in entries:
        if entry not in allowed:
            raise settings.invalid(key, f"may hold only {' and '.join(map(str, allowed))}, not {entry!r}")
    return {settings.describe(key): tuple(meanings[entry] for entry in entries)}


def agreed(spellings: Mapping[str, T]) -> T:
    """The value of a setting that may be spelled several ways at once. Keys describe where each came from."""
    (first, value), *others = spellings.items()
    for other, other_value in others:
        if other_value != value:
            raise CheckpointError(f"{first} and {other.removeprefix('config.json ')}, which disagree. Remove one.")
    return value


def is_whole(value: Any, minimum: int) -> bool:
    return _is_number(value) and value == int(value) and value >= minimum


def _is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))
