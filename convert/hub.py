"""From a path or a Hub id to a folder on this machine."""

import glob
import logging
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from convert.errors import CheckpointError, HubUnreachable, first_few
from convert.huggingface import COMPANION_FILES, CONFIG_FILE, read_raw_config
from convert.shards import INDEX_FILE, SINGLE_FILE, ShardTensor, describe_tensor, read_headers, read_weight_map
from convert.workers import workers

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TIMEOUT_SECONDS = 10

logger = logging.getLogger(__name__)


def locate(source: str | os.PathLike[str], check: Callable[[Path], object]) -> Path:
    """The folder that `source` names, downloaded if need be. Only a string can be a Hub id.

    A download calls `check` once its folder has the config and the index, so that it can be refused before the weights.
    """
    return _local_folder(source) or _download(os.fspath(source), check)


def locate_settings(source: str | os.PathLike[str]) -> Path:
    """As `locate`, but a download stops at the config, the tokenizer and the other small files."""
    if folder := _local_folder(source):
        return folder
    repo = os.fspath(source)
    try:
        offered = _list_files(repo)
    except _Unreachable as outage:
        return _from_cache(repo, read_raw_config, outage, needs=lambda folder: [])
    if CONFIG_FILE not in offered:
        raise _lacks(repo, [CONFIG_FILE])
    return _fetch(repo, [CONFIG_FILE, *COMPANION_FILES])


class Headers(NamedTuple):
    """A Hugging Face checkpoint's small files, and its tensors, which can be read once nothing is left to download."""

    folder: Path
    tensors: dict[str, ShardTensor]
    download_bytes: int


def locate_headers(source: str | os.PathLike[str], check: Callable[[Path], object]) -> Headers:
    """As `locate`, but only the header is fetched of a shard that the cache lacks. `check` sees local folders too."""
    if folder := _local_folder(source):
        check(folder)
        return Headers(folder, read_headers(folder), 0)
    folder = _download(repo := os.fspath(source), check, with_weights=False)
    absent = [shard for shard in _shards(folder) if not (folder / shard).exists()]
    with workers() as pool:
        remote = dict(zip(absent, pool.map(partial(_fetch_header, repo, folder), absent), strict=True))
    size = sum(tensor.spec.nbytes for header in remote.values() for tensor in header.values())
    return Headers(folder, read_headers(folder, remote), size)


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def _local_folder(source: str | os.PathLike[str]) -> Path | None:
    """The folder that `source` names, or None if it is a Hub id."""
    if not os.fspath(source):
        raise CheckpointError("The checkpoint's name is empty. Give a folder or a Hub id (owner/name).")
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        return path.absolute()
    if os.path.exists(path):
        raise CheckpointError(f"{path} is a file. Give the checkpoint's folder, the one that holds {CONFIG_FILE}.")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise CheckpointError(f"There is no folder {path}. Give a checkpoint's folder or a Hub id (owner/name).")
    return None


class _Unreachable(Exception):
    """The Hub gave no answer, as opposed to a refusal."""


def _download(repo: str, check: Callable[[Path], object], *, with_weights: bool = True) -> Path:
    try:
        offered = _list_files(repo)
    except _Unreachable as outage:
        return _from_cache(repo, check, outage, needs=_shards)

    if CONFIG_FILE not in offered:
        raise _lacks(repo, [CONFIG_FILE])
    folder = _fetch(repo, [CONFIG_FILE, INDEX_FILE])
    check(folder)
    shards = _shards(folder)
    if missing := [shard for shard in shards if shard not in offered]:
        raise _lacks(repo, missing)
    # A snapshot's folder is named after its commit, which keeps the weights in step with the config just checked.
    return _fetch(repo, [*COMPANION_FILES, *(shards if with_weights else ())], revision=folder.name)


def _from_cache(
    repo: str, check: Callable[[Path], object], outage: _Unreachable, needs: Callable[[Path], list[str]]
) -> Path:
    import huggingface_hub

    try:
        files = [CONFIG_FILE, INDEX_FILE, *COMPANION_FILES]
        folder = Path(huggingface_hub.snapshot_download(repo, allow_patterns=files, local_files_only=True))
        whole = all((folder / file).exists() for file in [CONFIG_FILE, *needs(folder)])
    except OSError:
        whole = False
    if not whole:
        raise HubUnreachable(
            f"There is no folder {repo}, the Hugging Face Hub cannot be reached ({outage}), and its local cache has "
            "no whole copy of that model. Check the path or the connection."
        ) from outage
    check(folder)
    logger.warning("The Hugging Face Hub cannot be reached (%s), so %s comes from the local cache.", outage, repo)
    return folder


def _list_files(repo: str) -> set[str]:
    """One request with a time limit. Downloads retry for long, so they are no way to learn that the Hub is down."""
    import httpx2
    from huggingface_hub import HfApi, errors

    try:
        return {file.rfilename for file in HfApi().model_info(repo, timeout=_TIMEOUT_SECONDS).siblings or ()}
    except errors.HFValidationError as error:
        raise CheckpointError(f"There is no folder {repo}, nor is that a valid Hub id. Check the spelling.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            raise _Unreachable(f"HTTP {status}") from error
        raise CheckpointError(
            f"There is no folder {repo}, and the Hugging Face Hub offers no model of that name (HTTP {status}). "
            "Check the spelling; for a private or gated model, run `hf auth login`."
        ) from error
    except (httpx2.HTTPError, OSError, ValueError) as error:  # A proxy's sign-in page in place of JSON is a ValueError.
        raise _Unreachable(_first_line(error)) from error


def _fetch(repo: str, files: list[str], revision: str | None = None) -> Path:
    """Downloads those of the files that the repository has."""
    import httpx2
    import huggingface_hub

    patterns = [glob.escape(file) for file in files]
    try:
        return Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except (httpx2.HTTPError, OSError, RuntimeError) as error:
        raise CheckpointError(
            f"Downloading {repo} failed: {_first_line(error)}. Check the connection, the free disk space and, for a "
            "gated model, `hf auth login`. Then try again: finished files are kept."
        ) from error


def _fetch_header(repo: str, folder: Path, shard: str) -> dict[str, ShardTensor]:
    import httpx2
    from huggingface_hub import HfApi, errors

    try:
        header = HfApi().parse_safetensors_file_metadata(repo, shard, revision=folder.name).tensors
    except (httpx2.HTTPError, OSError, errors.SafetensorsParsingError) as error:
        raise CheckpointError(
            f"Cannot read the header of {shard} in {repo}: {_first_line(error)}. Check the connection and try again, "
            f"or fetch the model first with `hf download {repo}`."
        ) from error
    return {name: describe_tensor(folder / shard, name, one.dtype, one.shape, 0) for name, one in header.items()}


def _shards(folder: Path) -> list[str]:
    weight_map = read_weight_map(folder)
    return [SINGLE_FILE] if weight_map is None else sorted(set(weight_map.values()))


def _lacks(repo: str, files: list[str]) -> CheckpointError:
    return CheckpointError(f"{repo} on the Hub has no {first_few(files)}. Use a model with safetensors weights.")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
