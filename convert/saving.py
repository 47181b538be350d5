"""Writing a checkpoint that is already open, or in memory, in the converted format."""

import hashlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from convert.layout import Layout
from convert.skeleton import orbax_files
from convert.staging import staged, sync, write_durably
from convert.stored import SET_ASIDE, STATE, write_manifest
from convert.weights import Weights
from convert.workers import in_order, workers
from convert.writing import ArrayWriter


def save_checkpoint(
    destination: Path, weights: Weights, files: Mapping[str, bytes], base: Mapping[str, Any] | None = None
) -> None:
    """The folder appears only when it is whole. With `base`, it is an adapter of the model that that describes."""
    groups = {STATE: weights.tensors, SET_ASIDE: weights.set_aside}
    layouts = {f"{group}/{name}": Layout.choose(spec) for group in groups for name, spec in groups[group].items()}
    with staged(destination) as folder, workers() as pool:
        checksums = {}
        for path, layout in layouts.items():
            array = ArrayWriter(path, layout, partial(weights.read, path.partition("/")[2]))
            checksums[path] = array.finish(folder, list(in_order(pool, array.tasks(folder))))
        seal(folder, layouts, checksums, {**files, **orbax_files(layouts, folder)}, base)


def seal(
    folder: Path,
    layouts: Mapping[str, Layout],
    checksums: Mapping[str, str],
    files: Mapping[str, bytes],
    base: Mapping[str, Any] | None = None,
) -> None:
    """Add the small files and the manifest to a folder whose arrays are written."""
    for path, contents in files.items():
        write_durably(folder / path, contents)
    checksums = {path: checksums[path] for path in layouts}
    checksums |= {path: hashlib.sha256(contents).hexdigest() for path, contents in files.items()}
    write_manifest(folder, layouts, checksums, base)
    for parent in {(folder / path).parent for path in checksums}:
        sync(parent)
