"""From a path or a Hub id to a folder on this machine."""

import logging
import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

from convert.config.quantization import QUANTIZATION_FILES
from convert.errors import CheckpointError, first_few
from convert.hf.code import read_code
from convert.hf.files import COMPANION_FILES, CONFIG_FILE, read_raw_config
from convert.hf.repository import Repository, Unreachable
from convert.hf.shards import INDEX_FILE, SINGLE_FILE, ShardTensor, read_headers, read_weight_map
from convert.io.files import StrPath, is_bucket
from convert.io.workers import workers

Check = Callable[[Path], object]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_REVISION = re.compile(r"[^\s/.][^\s/]*(/[^\s/.][^\s/]*)*")

logger = logging.getLogger(__name__)


def locate(source: StrPath, check: Check, revision: str | None = None) -> Path:
    """The folder that `source` names, downloaded if need be. Only a string can be a Hub id.

    A download calls `check` once its folder has the config and the index, so that it can be refused before the weights.
    """
    return local_folder(source, revision) or _download(Repository(os.fspath(source), revision), check, "weights")


def locate_settings(source: StrPath, revision: str | None = None) -> Path:
    """As `locate`, but a download stops at the config, the tokenizer and the other small files."""
    if folder := local_folder(source, revision):
        return folder
    return _download(Repository(os.fspath(source), revision), read_raw_config, "settings")


class Headers(NamedTuple):
    """A Hugging Face checkpoint's small files, and its tensors, which can be read once nothing is left to download."""

    folder: Path
    tensors: dict[str, ShardTensor]
    download_bytes: int = 0
    download: Callable[[], None] = lambda: None
    """Fetches the shards that the cache lacks, from the same commit."""


def locate_headers(source: StrPath, check: Check, revision: str | None = None) -> Headers:
    """As `locate`, but only the header is fetched of a shard that the cache lacks. `check` sees local folders too."""
    if folder := local_folder(source, revision):
        check(folder)
        return Headers(folder, read_headers(folder))
    folder = _download(repository := Repository(os.fspath(source), revision), check, "headers")
    return _remote_headers(repository, folder)


def locate_subfolder(source: StrPath, folder: Path, name: str) -> Headers | None:
    """The checkpoint that lies within another, if there is one. `folder` is where the other was located."""
    inner, is_local = folder / name, local_folder(source, None) is not None
    if not (is_local or ((inner / CONFIG_FILE).exists() and _is_whole(inner))):
        try:
            (repository := Repository(os.fspath(source), folder.name)).resolve()
        except Unreachable:
            logger.warning("The Hugging Face Hub cannot be reached, and its local cache has no whole %s/.", name)
            return None
        repository.fetch(folder, repository.offered(folder, [f"{name}/{file}" for file in (CONFIG_FILE, INDEX_FILE)]))
        return _remote_headers(repository, folder, f"{name}/") if (inner / CONFIG_FILE).exists() else None
    return Headers(inner, read_headers(inner)) if (inner / CONFIG_FILE).exists() else None


def _remote_headers(repository: Repository, snapshot: Path, within: str = "") -> Headers:
    absent = _absent_shards(folder := snapshot / within)
    paths = [within + shard for shard in absent]
    with workers() as pool:
        remote = dict(zip(absent, pool.map(partial(repository.fetch_header, snapshot), paths), strict=True))
    size = sum(tensor.spec.nbytes for header in remote.values() for tensor in header.values())
    tensors = read_headers(folder, remote)

    @cache  # Each load of one checkpoint asks for this.
    def download() -> None:
        repository.fetch(snapshot, paths)
        if read_headers(folder) != tensors:
            raise CheckpointError(f"The shards in {folder} are not those that the Hub described. Download them again.")
        if not within:
            repository.keep(folder)

    return Headers(folder, tensors, size, download) if absent else Headers(folder, tensors)


def refuse_revision(path: StrPath, revision: str | None) -> None:
    if revision is not None:
        raise CheckpointError(f"revision is for a Hub id, and {path} is not one. Leave revision out.")


def local_folder(source: StrPath, revision: str | None) -> Path | None:
    """The folder that `source` names, or None if it is a Hub id."""
    if not os.fspath(source):
        raise CheckpointError("The checkpoint's name is empty. Give a folder or a Hub id (owner/name).")
    if is_bucket(source):
        raise CheckpointError(f"From a bucket only a converted model can be read. Copy {source} to this machine.")
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        refuse_revision(path, revision)
        return path.absolute()
    if os.path.exists(path):
        raise CheckpointError(f"{path} is a file. Give the checkpoint's folder, the one that holds {CONFIG_FILE}.")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise CheckpointError(f"There is no folder {path}. Give a checkpoint's folder or a Hub id (owner/name).")
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise CheckpointError(f"revision must be the name of a branch, a tag or a commit, not {revision!r}.")
    return None


def _download(repository: Repository, check: Check, wanted: Literal["settings", "headers", "weights"]) -> Path:
    try:
        folder = repository.resolve()
    except Unreachable as outage:
        return _from_cache(repository, check, outage, with_weights=wanted != "settings")

    repository.fetch(folder, repository.offered(folder, [CONFIG_FILE, *QUANTIZATION_FILES, INDEX_FILE]))
    check(folder)
    shards = [] if wanted == "settings" else _absent_shards(folder)
    offered = repository.offered(
        folder, [*(file for file in COMPANION_FILES if file not in QUANTIZATION_FILES), *shards]
    )
    if missing := [shard for shard in shards if shard not in offered]:
        raise CheckpointError(
            f"{repository.name} on the Hub has no {first_few(missing)}. Use a model with safetensors weights."
        )
    repository.fetch(folder, [file for file in COMPANION_FILES if file in offered])
    if wanted != "settings":
        read_code(folder, lambda names: repository.fetch(folder, repository.offered(folder, names)))
    # A shard that an earlier commit shares costs only a link.
    repository.fetch(folder, [shard for shard in shards if wanted == "weights" or offered[shard]])
    # A snapshot with no weights must not take the place of one that can be loaded offline.
    if _is_whole(folder) or not _is_whole(repository.cached()):
        repository.keep(folder)
    return folder


def _from_cache(repository: Repository, check: Check, outage: Unreachable, *, with_weights: bool) -> Path:
    folder, name = repository.cached(), repository.name
    if folder is None or (with_weights and not _is_whole(folder)):
        raise CheckpointError(
            f"There is no folder {name}, the Hugging Face Hub cannot be reached ({outage}), and its local cache has "
            "no whole copy of that model. Check the path or the connection."
        ) from outage
    check(folder)
    logger.warning("The Hugging Face Hub cannot be reached (%s), so %s comes from the local cache.", outage, name)
    return folder


def _is_whole(folder: Path | None) -> bool:
    try:
        return folder is not None and not _absent_shards(folder)
    except CheckpointError:
        return False


def _absent_shards(folder: Path) -> list[str]:
    weight_map = read_weight_map(folder)
    shards = [SINGLE_FILE] if weight_map is None else sorted(set(weight_map.values()))
    return [shard for shard in shards if not (folder / shard).exists()]
