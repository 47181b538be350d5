"""The folder of an unfinished run, `OUTPUT.training`, from which the same command resumes."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from convert.io.locks import lock
from convert.io.staging import sync, writing_to
from convert.orbax.metadata import orbax_quietened
from minimax_jax.errors import InputError

RUN_FILE = "run.json"
_SUFFIX = ".training"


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
def workspace(output: Path, run: Mapping[str, Any]) -> Iterator[Workspace]:
    """Lock the folder for a run with these settings. It is removed when the block ends, unless that would lose work."""
    import orbax.checkpoint.experimental.v1 as ocp

    folder = output.with_name(output.name + _SUFFIX)
    if folder.exists() and not (folder / RUN_FILE).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is where this run would work, and something else is there. Move it.")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / RUN_FILE).open("a+b", buffering=0) as file:
        if not lock(file):
            raise InputError(f"Another run is training into {output}. Let it finish, or stop it and try again.")
        with orbax_quietened():
            keep = ocp.training.preservation_policies.LatestN(1)
            checkpointer = ocp.training.Checkpointer(
                folder / "steps", preservation_policy=keep, cleanup_tmp_directories=True
            )
        work = Workspace(folder, checkpointer)
        try:
            with checkpointer:
                if work.step:
                    _check_same(folder, run)
                else:
                    file.truncate(0)
                    file.write(json.dumps(run, indent=2).encode())
                    sync(folder / RUN_FILE)
                yield work
        except BaseException:
            if not work.step:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder)


def _check_same(folder: Path, run: Mapping[str, Any]) -> None:
    try:
        earlier = json.loads((folder / RUN_FILE).read_bytes())
    except ValueError:
        earlier = {}
    for name, value in run.items():
        if earlier.get(name) != value:
            change = "has changed" if name in ("model", "data") else f"was {earlier.get(name)} and is now {value}"
            raise InputError(
                f"{folder} holds an unfinished run that cannot be resumed, because its {name} {change}. "
                "Repeat the earlier command, or delete that folder to start again."
            )
