"""A checkpoint's small files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

from convert.errors import CheckpointError

StrPath = str | os.PathLike[str]
LFS_POINTER = b"version https://git-lfs"


def is_bucket(source: StrPath) -> TypeGuard[str]:
    return isinstance(source, str) and source.startswith(("gs://", "s3://"))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minimax-jax"


def lfs_pointer_error(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def read_file(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Restore it or download it again.") from error
    if data.startswith(LFS_POINTER):
        raise lfs_pointer_error(path)
    return data


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object. Given bytes, `json` accepts byte-order marks and UTF-16, which Windows tools write."""
    data = read_file(path)
    try:
        value = json.loads(data, object_pairs_hook=_without_conflicts)
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}. Correct it or download it again.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Correct it or download it again.")
    return value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"{key} is given twice with different values")
        result[key] = value
    return result


def encode_json(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_bytes(encode_json(value))
