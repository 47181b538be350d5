"""Settings that list one entry for each layer."""

from collections.abc import Mapping
from typing import Any, TypeVar

from convert.settings import Settings

T = TypeVar("T")


def read_schedule(settings: Settings, key: str, meanings: Mapping[Any, T], num_layers: int) -> dict[str, tuple[T, ...]]:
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
