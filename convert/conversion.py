"""From a Hugging Face checkpoint to an Orbax one, a piece at a time."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from convert.arrays import StoredArray
from convert.checkpoint import check_before_download
from convert.dialects import parse_config
from convert.errors import CheckpointError
from convert.generation import read_generation_settings
from convert.hub import locate
from convert.huggingface import CONFIG_FILE, HuggingFaceWeights, copy_companions, read_raw_config
from convert.staging import resolve_destination, staged
from convert.stored import SET_ASIDE, STATE, is_orbax, write_manifest
from convert.tensors import Index, TensorSpec

# Each worker holds one piece, so this bounds memory. Having several lets reading overlap writing.
_WORKERS = 4


def convert_checkpoint(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    progress: Callable[[int, int], None] | None = None,
) -> Path:
    """Converts a Hugging Face folder or Hub id into a self-contained Orbax checkpoint, and returns its path.

    The destination must not exist, and appears only when it is whole. `progress` is called on the calling thread with
    the bytes written so far and the total.
    """
    destination = resolve_destination(destination)
    with staged(destination) as folder:
        origin = locate(source, check_before_download)
        if is_orbax(origin):
            raise CheckpointError(f"{origin} is already an Orbax checkpoint. Use it as it is, or copy the folder.")
        weights = HuggingFaceWeights(origin, parse_config(read_raw_config(origin)))
        read_generation_settings(origin)  # A fault here would otherwise surface only on loading the result.
        _write(origin, weights, folder, progress or (lambda done, total: None))
    return destination


def _write(origin: Path, weights: HuggingFaceWeights, folder: Path, progress: Callable[[int, int], None]) -> None:
    groups = {STATE: weights.tensors, SET_ASIDE: weights.set_aside}
    done, total = 0, sum(spec.nbytes for specs in groups.values() for spec in specs.values())

    with _workers() as pool:
        pool.submit(_save_tree, folder, groups).result()
        shutil.copyfile(origin / CONFIG_FILE, folder / CONFIG_FILE)
        copy_companions(origin, folder)

        progress(done, total)
        with _as_os_error():
            arrays = {
                group: {name: StoredArray.create(folder / group / name, spec) for name, spec in specs.items()}
                for group, specs in groups.items()
            }
        copies = [
            pool.submit(_copy_piece, partial(weights.read, name), array, index)
            for group in arrays.values()
            for name, array in group.items()
            for index in array.pieces()
        ]
        for copy in copies:
            done += copy.result()
            progress(done, total)
    write_manifest(folder, arrays)


def _copy_piece(read: Callable[[Index], np.ndarray], array: StoredArray, index: Index) -> int:
    values = read(index)
    with _as_os_error():
        array.write(index, values)
    return values.nbytes


def _save_tree(folder: Path, groups: Mapping[str, Mapping[str, TensorSpec]]) -> None:
    """Has Orbax write the checkpoint with a stand-in for each array, which is then replaced.

    Orbax saves only whole arrays that are in memory, and one layer of a released model can be 11 GB.
    """
    trees = {group: {name: np.zeros(1) for name in specs} for group, specs in groups.items() if specs}
    with _orbax_quietened():
        import orbax.checkpoint.experimental.v1 as ocp

        context = ocp.Context()
        context.array.saving.use_ocdbt = False
        context.array.saving.use_zarr3 = True
        with context, _as_os_error():
            ocp.save_checkpointables(folder, trees)
    # Orbax needs only that this file exists, and would leave the path of the staging folder in it.
    (folder / "commit_success.txt").write_bytes(b"")


@contextmanager
def _workers() -> Iterator[ThreadPoolExecutor]:
    """On an error or Ctrl-C, drops the queue and waits for writes under way, so none lands after the clean-up."""
    pool = ThreadPoolExecutor(_WORKERS)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _as_os_error() -> Iterator[None]:
    """TensorStore raises ValueError when the disk is full, with the system's error number deep in its message."""
    try:
        yield
    except ValueError as error:
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise OSError(str(error).partition(" [")[0]) from error


@contextmanager
def _orbax_quietened() -> Iterator[None]:
    """Orbax warns that there is no OCDBT store to merge, and its logging configures a root logger with no handler."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "Skipping merge of OCDBT" not in record.getMessage()

    absl, root, stand_in = logging.getLogger("absl"), logging.getLogger(), logging.NullHandler()
    absl.addFilter(is_relevant)
    root.addHandler(stand_in)
    try:
        yield
    finally:
        absl.removeFilter(is_relevant)
        root.removeHandler(stand_in)
