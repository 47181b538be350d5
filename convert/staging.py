"""Folders that appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from convert.errors import CheckpointError


def resolve_destination(destination: str | os.PathLike[str]) -> Path:
    if not os.fspath(destination):
        raise CheckpointError("The destination's name is empty. Give the path of a new folder.")
    if "://" in os.fspath(destination):
        raise CheckpointError(f"{destination} is a URL. Give the path of a new folder on this machine.")
    return Path(os.path.expanduser(destination)).absolute()


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Gives a path at which to make a folder, and moves that folder to `destination` if the block finishes.

    A destination that exists or cannot be written is refused on entry. Whatever stops the block, nothing is left.
    """
    _refuse_existing(destination)
    # The nearest folder that exists is on the destination's file system, so the move is a rename.
    beside = next(parent for parent in destination.parents if os.path.lexists(parent))
    try:
        with tempfile.TemporaryDirectory(prefix=f"{destination.name}.partial-", dir=beside) as scratch:
            folder = Path(scratch, "checkpoint")
            yield folder
            _refuse_existing(destination)
            destination.parent.mkdir(parents=True, exist_ok=True)
            try:
                # Should a rival win the race from here, this fails: a folder never replaces a file or a full folder.
                folder.rename(destination)
            except OSError:
                _refuse_existing(destination)
                raise
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {destination}: {error.strerror or error}. Choose a writable place with enough free space."
        ) from error


def _refuse_existing(destination: Path) -> None:
    if os.path.lexists(destination):
        raise CheckpointError(f"{destination} already exists. Remove it or choose another destination.")
