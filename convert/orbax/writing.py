"""Writing the converted format a piece at a time: from an open checkpoint, or resumably from a conversion's plan."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from convert.io.staging import staged, sync, write_durably
from convert.io.workers import Progress, in_order, workers
from convert.orbax.journal import Journal
from convert.orbax.layout import METADATA_FILE, Layout, Piece, checksum
from convert.orbax.metadata import orbax_files
from convert.orbax.plan import ArrayPlan, choose_layouts
from convert.orbax.reading import STATE, write_manifest
from convert.quantizing.weights import QuantizedWeights
from convert.tensors.specs import Index
from convert.tensors.weights import Weights


@dataclass(frozen=True)
class ArrayWriter:
    path: str
    layout: Layout
    read: Callable[[Index], np.ndarray]

    def tasks(self, folder: Path) -> Iterator[Callable[[], bytes]]:
        """One for each piece, which writes it and returns its CRCs."""
        (folder / self.path).mkdir(parents=True)
        return (partial(self._write, folder / self.path, piece) for piece in self.layout.pieces())

    def finish(self, folder: Path, crcs: list[bytes]) -> str:
        """Makes the array whole on disk, and returns its checksum."""
        write_durably(folder / self.path / METADATA_FILE, metadata := self.layout.metadata())
        sync(folder / self.path)
        return checksum(metadata, crcs)

    def _write(self, folder: Path, piece: Piece) -> bytes:
        contents, crcs = piece.encode(self.read(piece.index))
        write_durably(folder / piece.file, contents.data)
        return crcs


def save_checkpoint(
    destination: Path, weights: Weights, files: Mapping[str, bytes], base: Mapping[str, Any] | None = None
) -> None:
    """The folder appears only when it is whole. With `base`, it is an adapter of the model that that describes."""
    layouts = choose_layouts(weights.tensors, weights.set_aside)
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
    """Add the small files and the manifest to a folder whose arrays, and whatever else has a checksum, are written."""
    for path, contents in files.items():
        write_durably(folder / path, contents)
    checksums = {path: checksums[path] for path in (*layouts, *checksums)}
    checksums |= {path: hashlib.sha256(contents).hexdigest() for path, contents in files.items()}
    write_manifest(folder, layouts, checksums, base)
    for parent in {(folder / path).parent for path in checksums}:
        sync(parent)


def finished_arrays(plan: ArrayPlan, folder: Path, listed: Mapping[str, str]) -> dict[str, str]:
    """What need not be written again. A weight and the scales found for it count only together."""
    whole = plan.whole_arrays(folder, listed)
    return {path: whole[path] for paths in _by_source(plan) if whole.keys() >= set(paths) for path in paths}


def write_arrays(plan: ArrayPlan, journal: Journal, pool: Executor, progress: Progress) -> None:
    """Writes each array that the journal lacks, and records it there."""
    folder, total = journal.folder, sum(layout.spec.nbytes for layout in plan.layouts.values())
    done = sum(plan.layouts[path].spec.nbytes for path in journal.finished)
    progress(done, total)

    def collect(array: ArrayWriter, results: Iterator[bytes]) -> str:
        nonlocal done
        crcs = []
        for piece in array.layout.pieces():
            crcs.append(next(results))
            done += piece.nbytes
            progress(done, total)
        return array.finish(folder, crcs)

    missing = [paths for paths in _by_source(plan) if paths[0] not in journal.finished]
    # The workers run ahead into the next tensors while this thread finishes one.
    behind, ahead = itertools.tee(_arrays(plan, *paths) for paths in missing)
    results = in_order(pool, (task for weight, *_ in ahead for task in weight.tasks(folder)))
    for weight, *scales in behind:
        checksums = {weight.path: collect(weight, results)}
        checksums |= {array.path: collect(array, (task() for task in array.tasks(folder))) for array in scales}
        journal.record(checksums)


def _by_source(plan: ArrayPlan) -> Iterator[list[str]]:
    """The arrays that each of the source's tensors becomes: itself, and its scales if it is being quantized."""
    quantized = plan.weights.scales if isinstance(plan.weights, QuantizedWeights) else {}
    pairs = {f"{STATE}/{values}": f"{STATE}/{scales}" for values, scales in quantized.items()}
    for path in filter(lambda path: path not in pairs.values(), plan.layouts):
        yield [path, pairs[path]] if path in pairs else [path]


def _arrays(plan: ArrayPlan, path: str, scales: str | None = None) -> list[ArrayWriter]:
    name, layouts = path.partition("/")[2], plan.layouts
    if scales is None:
        return [ArrayWriter(path, layouts[path], partial(plan.weights.read, name))]
    quantizer = cast(QuantizedWeights, plan.weights).quantizer(name)
    return [
        ArrayWriter(path, layouts[path], quantizer.read_values),
        ArrayWriter(scales, layouts[scales], quantizer.read_scales),
    ]
