"""Streaming a source's tensors into a partial folder, a piece at a time."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from convert.fp8 import Quantiser
from convert.layout import METADATA_FILE, Layout, Piece, checksum
from convert.partial import Journal
from convert.quantisation import SCALE
from convert.staging import sync, write_durably
from convert.survey import Survey
from convert.tensors import Index
from convert.workers import Progress, in_order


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


def finished_arrays(survey: Survey, folder: Path, listed: Mapping[str, str]) -> dict[str, str]:
    """What need not be written again. A weight and the scales found for it count only together."""
    whole = survey.whole_arrays(folder, listed)
    return {path: whole[path] for paths in _by_source(survey) if whole.keys() >= set(paths) for path in paths}


def write_arrays(survey: Survey, journal: Journal, pool: Executor, progress: Progress) -> None:
    """Writes each array that the journal lacks, and records it there."""
    folder, total = journal.folder, sum(layout.spec.nbytes for layout in survey.layouts.values())
    done = sum(survey.layouts[path].spec.nbytes for path in journal.finished)
    progress(done, total)

    def collect(array: ArrayWriter, results: Iterator[bytes]) -> str:
        nonlocal done
        crcs = []
        for piece in array.layout.pieces():
            crcs.append(next(results))
            done += piece.nbytes
            progress(done, total)
        return array.finish(folder, crcs)

    missing = [paths for paths in _by_source(survey) if paths[0] not in journal.finished]
    # The workers run ahead into the next tensors while this thread finishes one.
    behind, ahead = itertools.tee(_arrays(survey, *paths) for paths in missing)
    results = in_order(pool, (task for weight, *_ in ahead for task in weight.tasks(folder)))
    for weight, *scales in behind:
        checksums = {weight.path: collect(weight, results)}
        checksums |= {array.path: collect(array, (task() for task in array.tasks(folder))) for array in scales}
        journal.record(checksums)


def _by_source(survey: Survey) -> Iterator[list[str]]:
    """The arrays that each of the source's tensors becomes: itself, and its scales if it is being quantised."""
    sources = survey.weights.tensors.keys() | survey.weights.set_aside.keys()
    for path in survey.layouts:
        if (name := path.partition("/")[2]) in sources:
            is_quantised = path + SCALE in survey.layouts and name + SCALE not in sources
            yield [path, path + SCALE] if is_quantised else [path]


def _arrays(survey: Survey, path: str, scales: str | None = None) -> list[ArrayWriter]:
    name, layouts = path.partition("/")[2], survey.layouts
    read = partial(survey.weights.read, name)
    if scales is None:
        return [ArrayWriter(path, layouts[path], read)]
    quantiser = Quantiser(name, read, layouts[path].spec, layouts[scales].spec)
    return [
        ArrayWriter(path, layouts[path], quantiser.read_weight),
        ArrayWriter(scales, layouts[scales], quantiser.read_scales),
    ]
