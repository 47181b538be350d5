"""Room on the disk."""

import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from convert.errors import CheckpointError
from convert.io.staging import nearest_folder


def require_space(needs: Mapping[str, tuple[Path, int]]) -> None:
    """Takes the place and the bytes of each thing to be written. Those on one file system share its free space."""
    by_device: dict[int, dict[str, tuple[Path, int]]] = defaultdict(dict)
    for what, (place, size) in needs.items():
        if size:
            by_device[nearest_folder(place).stat().st_dev][what] = place, size
    for shared in by_device.values():
        places, sizes = zip(*shared.values(), strict=True)
        if sum(sizes) > (free := free_bytes(places[0])):
            wants = " and ".join(f"{what} needs {format_size(size)} at {at}" for what, (at, size) in shared.items())
            raise CheckpointError(
                f"There is not enough disk space: {wants}, but only {format_size(free)} is free. "
                f"Free {format_size(sum(sizes) - free)} more, or choose another disk."
            )


def free_bytes(place: Path) -> int:
    return shutil.disk_usage(nearest_folder(place)).free


def format_size(count: float) -> str:
    unit, size = next(((unit, size) for unit, size in [("GB", 1e9), ("MB", 1e6)] if count >= size), ("kB", 1e3))
    return f"{count / size:,.1f} {unit}"
