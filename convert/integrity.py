"""Checking every byte of a converted checkpoint against the checksums in its manifest."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from convert.checkpoint import open_checkpoint
from convert.errors import CheckpointError, first_few
from convert.io.files import StrPath
from convert.io.workers import Progress, in_order, workers
from convert.orbax.layout import METADATA_FILE, Layout, Piece, checksum
from convert.orbax.reading import (
    MANIFEST_FILE,
    SET_ASIDE,
    STATE,
    StoredArray,
    damaged,
    file_checksum,
    is_orbax,
    read_manifest,
)

_INNER_PATH = re.compile(r"(\w+/)*\w[\w.-]*")


def check_checkpoint(folder: StrPath, *, progress: Progress | None = None) -> None:
    """Reads all of a converted checkpoint, and raises an error that names the tensors and files that are damaged.

    `progress` is called on the calling thread with the bytes read so far and the total.
    """
    folder = Path(os.path.expanduser(folder)).absolute()
    if not is_orbax(folder):
        cause = f"{folder} is not a converted checkpoint" if folder.exists() else f"There is no folder {folder}"
        raise CheckpointError(f"{cause}. Give a folder that a conversion wrote, since only those have checksums.")
    manifest = read_manifest(folder)
    recorded = manifest.section("checksums")
    arrays = [f"{group}/{name}" for group in (STATE, SET_ASIDE) for name in manifest.section(group)]
    for path in (*arrays, *recorded):
        if path not in recorded or not _INNER_PATH.fullmatch(path):
            raise damaged(folder / MANIFEST_FILE, f"it has no valid checksum for {path!r}")

    faults, layouts = {}, {}
    for path in arrays:
        try:
            layouts[path] = StoredArray(folder / path).layout
        except ValueError:
            faults[path] = f"its {METADATA_FILE} is missing or unreadable"
    found = dict(_array_checksums(folder, layouts, faults, progress or (lambda done, total: None)))
    for path in recorded:
        if path not in faults and (found.get(path) or file_checksum(folder / path)) != recorded.get(path):
            faults[path] = "it is not what was written" if (folder / path).exists() else "it is missing"
    if faults:
        raise damaged(folder, first_few((f"{path} ({fault})" for path, fault in faults.items()), limit=20))
    open_checkpoint(folder)  # The manifest has no checksum of its own, but must agree with the files and the config.


def _array_checksums(
    folder: Path, layouts: dict[str, Layout], faults: dict[str, str], progress: Progress
) -> Iterator[tuple[str, str]]:
    """An array with a bad file gets an entry in `faults` in place of a checksum."""
    done, total = 0, sum(layout.spec.nbytes for layout in layouts.values())
    progress(done, total)
    with workers() as pool:
        tasks = (partial(_read_crcs, folder / path, piece) for path in layouts for piece in layouts[path].pieces())
        results = in_order(pool, tasks)
        for path, layout in layouts.items():
            crcs = []
            for piece in layout.pieces():
                if isinstance(result := next(results), bytes):
                    crcs.append(result)
                else:
                    faults.setdefault(path, f"its file {piece.file} {result}")
                done += piece.nbytes
                progress(done, total)
            if path not in faults:
                yield path, checksum((folder / path / METADATA_FILE).read_bytes(), crcs)


def _read_crcs(array: Path, piece: Piece) -> bytes | str:
    """The CRCs of a piece's tiles, or what is wrong with its file."""
    try:
        contents = np.fromfile(array / piece.file, np.uint8)
    except OSError as error:
        return "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror}"
    return piece.verify(contents) or "fails its checksum"
