"""The folder of an unfinished run, `OUTPUT.training`, from which the same command resumes."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax

from convert.io.locks import lock
from convert.io.staging import sync, writing_to
from convert.orbax.metadata import orbax_quietened
from minimax_jax.distributed import ALONE, Hosts
from minimax_jax.errors import InputError

RUN_FILE = "run.json"
_SUFFIX, _STEPS = ".training", "steps"
_DIGESTS = ("model", "data")


class Workspace:
    """Orbax makes each checkpoint appear whole, and only the latest is kept."""

    def __init__(self, folder: Path, checkpointer: Any) -> None:
        self.folder, self._checkpointer = folder, checkpointer

    @property
    def step(self) -> int:
        return 0 if (latest := self._checkpointer.latest) is None else latest.step

    def save(self, step: int, state: Any, history: Mapping[str, Any]) -> None:
        with writing_to(self.folder), orbax_quietened():
            self._checkpointer.save_checkpointables(step, {"state": jax.tree.leaves(state), "history": dict(history)})

    def load(self, state: Any) -> tuple[Any, dict[str, Any]]:
        """The latest state, on the mesh of this one, which gives up its memory first."""
        leaves, structure = jax.tree.flatten(state)
        wanted = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) for leaf in leaves]
        for leaf in leaves:
            leaf.delete()
        try:
            with orbax_quietened():
                found = self._checkpointer.load_checkpointables(self.step, {"state": wanted, "history": None})
        except Exception as error:  # Orbax raises nothing more specific.
            raise InputError(f"The checkpoint in {self.folder} cannot be read. Delete it to start again.") from error
        return jax.tree.unflatten(structure, found["state"]), found["history"]


@contextlib.contextmanager
def workspace(output: Path, run: Mapping[str, Any], hosts: Hosts = ALONE) -> Iterator[Workspace]:
    """Lock the folder for a run with these settings. It is removed when the block ends, unless that would lose work.

    Each process writes its own shards there, and process 0 does all else.
    """
    import orbax.checkpoint.experimental.v1 as ocp

    folder = output.with_name(output.name + _SUFFIX)
    with _locked(folder, output, run) if hosts.leads else contextlib.nullcontext() as file:
        if not all(hosts.gather(hosts.gather(str(folder))[0] == str(folder) and (folder / RUN_FILE).exists())):
            raise InputError(f"Every host must see process 0's {folder}. Put the output on a shared file system.")
        with orbax_quietened():
            keep = ocp.training.preservation_policies.LatestN(1)
            checkpointer = ocp.training.Checkpointer(
                folder / _STEPS, preservation_policy=keep, cleanup_tmp_directories=True
            )
        work = Workspace(folder, checkpointer)
        try:
            with checkpointer:
                if work.step:
                    _check_same(folder, run)
                elif file:
                    _record(file, run)
                yield work
        except BaseException:
            if file and not work.step:
                _remove(folder)
            raise
        if file:
            _remove(folder)


@contextlib.contextmanager
def _locked(folder: Path, output: Path, run: Mapping[str, Any]) -> Iterator[BinaryIO]:
    if os.path.lexists(folder) and not _is_ours(folder):
        raise InputError(f"{folder} is where this run would work, and something else is there. Move it.")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / RUN_FILE).open("a+b", buffering=0) as file:
        if not lock(file):
            raise InputError(f"Another run is training into {output}. Let it finish, or stop it and try again.")
        if not file.tell():
            _record(file, run)
        yield file


def _is_ours(folder: Path) -> bool:
    """Whether a run made this folder, or it has nothing to lose. Other programs write a `run.json` too."""
    if folder.is_symlink() or not folder.is_dir():
        return False
    is_blank = all(each.name == RUN_FILE and not each.lstat().st_size for each in folder.iterdir())
    earlier = _read_run(folder)
    return is_blank or all(re.fullmatch("[0-9a-f]{64}", str(earlier.get(name))) for name in _DIGESTS)


def _record(file: BinaryIO, run: Mapping[str, Any]) -> None:
    """It is written over and never cut short, so that a kill never leaves it empty beside the steps."""
    with open(file.name, "r+b") as again:
        again.write(json.dumps(run, indent=2).encode().ljust(os.fstat(file.fileno()).st_size))
    sync(Path(file.name))


def _read_run(folder: Path) -> dict[str, Any]:
    try:
        return {**json.loads((folder / RUN_FILE).read_bytes())}
    except (OSError, TypeError, ValueError):
        return {}


def _remove(folder: Path) -> None:
    """Only what a run makes. Anything else that has been put there keeps the folder."""
    shutil.rmtree(folder / _STEPS, ignore_errors=True)
    with contextlib.suppress(OSError):
        (folder / RUN_FILE).unlink()
        folder.rmdir()


def _check_same(folder: Path, run: Mapping[str, Any]) -> None:
    earlier = _read_run(folder)
    for name, value in run.items():
        if earlier.get(name) != value:
            change = "has changed" if name in _DIGESTS else f"was {earlier.get(name)} and is now {value}"
            raise InputError(
                f"{folder} holds an unfinished run that cannot be resumed, because its {name} {change}. "
                "Repeat the earlier command, or delete that folder to start again."
            )
