"""Folders that appear whole or not at all."""

import errno
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convert.errors import CheckpointError
from convert.io.files import StrPath
from convert.io.locks import lock

_PARTIAL, _LOCK = ".partial-", "minimax-jax.lock"


def resolve_destination(destination: StrPath) -> Path:
    if not os.fspath(destination):
        raise CheckpointError("The destination's name is empty. Give the path of a new folder.")
    if "://" in os.fspath(destination):
        raise CheckpointError(f"{destination} is a URL. Give the path of a new folder on this machine.")
    return Path(os.path.expanduser(destination)).absolute()


def nearest_folder(path: Path) -> Path:
    """The path or its nearest ancestor that exists, which is on the file system that would hold it."""
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def check_destination(destination: Path) -> None:
    """Refuses a destination that exists or cannot be made, and leaves no trace."""
    refuse_existing(destination)
    tempfile.TemporaryFile(dir=nearest_folder(destination)).close()


def refuse_existing(destination: Path) -> None:
    if os.path.lexists(destination):
        raise CheckpointError(f"{destination} already exists. Remove it or choose another destination.")


@contextmanager
def writing_to(destination: Path) -> Iterator[None]:
    """Puts the system's refusals into words."""
    try:
        yield
    except OSError as error:
        remedy = "Choose a writable place with enough free space"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some space and run the same command again"
        raise CheckpointError(f"Cannot write {destination}: {error.strerror or error}. {remedy}.") from error


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Gives a path at which to make a folder, and moves that folder to `destination` if the block finishes.

    A destination that exists or cannot be written is refused on entry. Whatever stops the block, nothing is left, but
    that a kill leaves its work for the next run to remove.
    """
    refuse_existing(destination)
    prefix, beside = destination.name + _PARTIAL, nearest_folder(destination)
    with writing_to(destination):
        remove_abandoned(destination)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=beside) as scratch, Path(scratch, _LOCK).open("wb") as file:
            if not lock(file):
                raise CheckpointError(f"Another run is writing {destination}. Let it finish, or stop it and try again.")
            yield (folder := Path(scratch, "checkpoint"))
            publish(folder, destination)


def remove_abandoned(destination: Path) -> None:
    """Removes what `staged` was making for this destination in processes that have since been killed."""
    for marker in nearest_folder(destination).glob(f"{glob.escape(destination.name)}{_PARTIAL}*/{_LOCK}"):
        with suppress(FileNotFoundError, PermissionError), marker.open("r+b") as file:
            if not marker.parent.is_symlink() and lock(file):
                shutil.rmtree(marker.parent)


def publish(folder: Path, destination: Path) -> None:
    """Renames a finished folder, which must be on the destination's file system."""
    refuse_existing(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        # Should a rival win the race from here, this fails: a folder never replaces a file or a full folder.
        folder.rename(destination)
    except OSError:
        refuse_existing(destination)
        raise


def write_durably(path: Path, contents: bytes | memoryview) -> None:
    """Returns once the contents would survive a power cut."""
    with path.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):
            # The next write then reuses these pages, which is cheaper than evicting others.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync(folder: Path) -> None:
    """Returns once a file, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems have no such step for a folder.
            raise
    finally:
        os.close(descriptor)
