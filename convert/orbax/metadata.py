"""The files that make a folder of Zarr arrays an Orbax checkpoint."""

import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np


def orbax_files(arrays: Iterable[str], scratch: Path) -> dict[str, bytes]:
    """The files that Orbax keeps beside arrays at these paths, each of the form `checkpointable/name`.

    Orbax saves only whole arrays that are in memory, and one layer of a released model can be 11 GB. So it saves a
    stand-in for each, in a folder under `scratch`, and all but the stand-ins is kept.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as parent:
        folder = Path(parent, "checkpoint")
        if jax.distributed.is_initialized():  # Here Orbax would wait for every process to do the same.
            code = f"import sys, {__name__} as here; here.save_stand_ins(sys.stdin.read().split(), sys.argv[1])"
            variables = os.environ | {"JAX_PLATFORMS": "cpu"}
            command = [sys.executable, "-c", code, str(folder)]
            subprocess.run(command, input=" ".join(arrays), text=True, env=variables, check=True)
        else:
            save_stand_ins(arrays, folder)
        paths = sorted(path for path in (*folder.glob("*"), *folder.glob("*/*")) if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    # Orbax needs only that this file exists, and would leave the path of the scratch folder in it.
    return files | {"commit_success.txt": b""}


def save_stand_ins(arrays: Iterable[str], folder: Path | str) -> None:
    trees: dict[str, dict[str, np.ndarray]] = {}
    for group, name in (array.split("/") for array in arrays):
        trees.setdefault(group, {})[name] = np.zeros(1)
    with orbax_quietened():
        import orbax.checkpoint.experimental.v1 as ocp

        context = ocp.Context()
        context.array.saving.use_ocdbt = False
        context.array.saving.use_zarr3 = True
        with context, _as_os_error():
            ocp.save_checkpointables(folder, trees)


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
def orbax_quietened() -> Iterator[None]:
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
