"""The folder of an unfinished conversion, from which a later run resumes.

It lies beside the destination and becomes it by one rename. Its journal has a line of JSON that says what is being
converted, and then a line for each tensor, added only once the tensor's files are safely on disk.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from convert.errors import CheckpointError, first_few
from convert.io.locks import lock
from convert.io.staging import publish, refuse_existing, sync

JOURNAL_FILE = "conversion.journal"
_SUFFIX = ".partial"


@dataclass(frozen=True)
class Recipe:
    """All that decides the arrays' bytes. Work is resumed only under the recipe that began it."""

    quantize: str | None
    shards: Mapping[str, str | None]
    """A fingerprint of each, or None for one that is yet to be downloaded."""
    layouts: str
    """A digest of the arrays' names, shapes, dtypes and tilings."""


def partial_folder(destination: Path) -> Path:
    return destination.with_name(destination.name + _SUFFIX)


def is_partial(folder: Path) -> bool:
    return folder.resolve().name.endswith(_SUFFIX) and (folder / JOURNAL_FILE).exists()


def read_journal(folder: Path, recipe: Recipe) -> dict[str, str]:
    """The checksum of each array that an earlier run finished. Work under another recipe is refused, never lost."""
    if not os.path.lexists(folder):
        return {}
    if folder.is_symlink() or not folder.is_dir() or (any(folder.iterdir()) and not is_partial(folder)):
        raise CheckpointError(
            f"{folder} is where the conversion would work, and something else is there. "
            "Move it or choose another destination."
        )
    lines = (folder / JOURNAL_FILE).read_bytes().split(b"\n") if is_partial(folder) else [b""]
    earlier, *records = map(_parse, lines)
    finished = {path: checksum for record in records for path, checksum in record.items()}
    if finished and earlier != asdict(recipe):
        raise CheckpointError(
            f"{folder} holds an unfinished conversion that cannot be resumed, because {_difference(earlier, recipe)}. "
            "Repeat the earlier command with the same source, or delete that folder to start again."
        )
    return finished


class Journal:
    """The right to write in a partial folder."""

    def __init__(self, folder: Path, file: BinaryIO) -> None:
        self.folder, self._file = folder, file
        self.finished: dict[str, str] = {}

    def begin(self, recipe: Recipe, finished: Mapping[str, str]) -> None:
        """Keeps these arrays of an earlier run, and nothing else."""
        self.finished = dict(finished)
        _prune(self.folder, keep=finished)
        if not finished:
            self._file.truncate(0)
            self._append(json.dumps(asdict(recipe)))

    def record(self, checksums: Mapping[str, str]) -> None:
        # The line break comes first, so that a line which a kill has cut short cannot spoil the next.
        self._append("\n" + json.dumps(checksums))
        self.finished |= checksums

    def _append(self, text: str) -> None:
        data = text.encode()
        while data:
            data = data[self._file.write(data) :]


@contextmanager
def resumable(destination: Path, recipe: Recipe) -> Iterator[tuple[Journal, dict[str, str]]]:
    """Locks the partial folder, gives its journal and what that lists, and publishes it if the block finishes.

    Whatever stops the block, finished arrays are kept. With none, nothing is left.
    """
    folder = partial_folder(destination)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / JOURNAL_FILE).open("ab", buffering=0) as file:
        if not lock(file):
            raise CheckpointError(f"Another conversion is writing {folder}. Let it finish, or stop it and try again.")
        listed = read_journal(folder, recipe)
        journal = Journal(folder, file)
        try:
            refuse_existing(destination)
            yield journal, listed
            publish(folder, destination)
        except BaseException:
            if not (listed or journal.finished):
                with suppress(OSError):
                    _prune(folder, keep=())
                    (folder / JOURNAL_FILE).unlink()
                    folder.rmdir()
            raise
        (destination / JOURNAL_FILE).unlink()
        sync(destination.parent)


def _prune(folder: Path, keep: Collection[str]) -> None:
    """Removes all but the journal and the arrays at these paths."""
    groups = {path.partition("/")[0] for path in keep}
    kept = {JOURNAL_FILE, *groups, *keep}
    for path in [*folder.iterdir(), *(path for group in groups for path in (folder / group).iterdir())]:
        if path.relative_to(folder).as_posix() in kept:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _parse(line: bytes) -> dict:
    """A line that was cut short says nothing."""
    try:
        value = json.loads(line)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _difference(earlier: dict, recipe: Recipe) -> str:
    if earlier.keys() != asdict(recipe).keys():
        return f"its {JOURNAL_FILE} is damaged, or from another version of minimax-jax"
    if earlier["quantize"] != recipe.quantize:
        return f"it was begun with quantize={earlier['quantize']} and this run has quantize={recipe.quantize}"
    if changed := {shard for shard, _ in earlier["shards"].items() ^ recipe.shards.items()}:
        return f"the source has changed since it was begun ({first_few(sorted(changed))})"
    return "it was begun by a version of minimax-jax that lays arrays out differently"
