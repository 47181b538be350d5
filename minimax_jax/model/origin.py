"""Where a model came from, which is where its tokenizer and its adapter's base still are."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Origin:
    folder: Path | None = None
    """Has its small files."""
    place: str | None = None
    """What `open_place` finds its checkpoint by, or None if its weights were made here."""
    config: bytes | None = None
    """Its `config.json`, if no folder has that."""
