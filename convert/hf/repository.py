"""One revision of a model on the Hugging Face Hub, and its copy in the Hub's local cache.

Files are asked for by name, since a mirror may have no listing. They are asked for by commit too, so they belong
together, and so that the cache's name for the revision moves only when `keep` says so.
"""

import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from convert.errors import CheckpointError
from convert.hf.files import COMPANION_FILES, CONFIG_FILE
from convert.hf.shards import INDEX_FILE, ShardTensor, describe_tensor
from convert.io.files import StrPath
from convert.io.workers import workers

SMALL_FILES = (CONFIG_FILE, INDEX_FILE, *COMPANION_FILES)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 10
_download_dir: ContextVar[StrPath | None] = ContextVar("download_dir", default=None)


class Unreachable(Exception):
    """The Hub gave no answer, as opposed to a refusal."""


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(_download_dir.get() or constants.HF_HUB_CACHE).expanduser().absolute()


@contextmanager
def downloading_to(folder: StrPath | None) -> Iterator[None]:
    """The repositories that are opened in the block have their cache there."""
    before = _download_dir.set(folder)
    try:
        yield
    finally:
        _download_dir.reset(before)


class Repository:
    """A snapshot is a folder of the cache that is named after its commit."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision or "main"
        self._cache = cache_folder() / f"models--{name.replace('/', '--')}"

    def resolve(self) -> Path:
        """The revision's snapshot, which may not exist yet.

        It takes one request with a time limit. Downloads retry for long, so they cannot tell that the Hub is down.
        """
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(self.name, CONFIG_FILE, revision=self.revision)
            commit = get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).commit_hash
        except errors.HFValidationError as error:
            raise CheckpointError(
                f"There is no folder {self.name}, nor is that a valid Hub id. Check the spelling."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(
                f"{self.name} on the Hub has no revision {self.revision}. Give a branch, a tag or a commit."
            ) from error
        except errors.HfHubHTTPError as error:
            if (status := error.response.status_code) not in (401, 403, 404):
                raise Unreachable(f"HTTP {status}") from error
            raise CheckpointError(
                f"There is no folder {self.name}, and the Hugging Face Hub offers no {CONFIG_FILE} under that name at "
                f"the revision {self.revision} (HTTP {status}). Check the spelling; for a private or gated model, run "
                "`hf auth login`."
            ) from error
        except _failures() as error:
            raise Unreachable(_first_line(error)) from error
        if not _COMMIT.fullmatch(commit or ""):
            raise Unreachable("something else answered in its place, such as a proxy's sign-in page")
        return self._cache / "snapshots" / str(commit)

    def offered(self, snapshot: Path, files: Iterable[str]) -> dict[str, bool]:
        """Those of the files that the commit has, each with whether its bytes are in the cache already."""
        with workers() as pool:
            found = dict(zip(files := list(files), pool.map(partial(self._look_up, snapshot), files), strict=True))
        return {file: cached for file, cached in found.items() if cached is not None}

    def fetch(self, snapshot: Path, files: Iterable[str]) -> None:
        from huggingface_hub import hf_hub_download

        try:
            with workers() as pool:
                list(
                    pool.map(
                        partial(hf_hub_download, self.name, revision=snapshot.name, cache_dir=self._cache.parent), files
                    )
                )
        except _failures() as error:
            raise self._failed(error) from error

    def fetch_header(self, snapshot: Path, shard: str) -> dict[str, ShardTensor]:
        from huggingface_hub import HfApi

        try:
            header = HfApi().parse_safetensors_file_metadata(self.name, shard, revision=snapshot.name).tensors
        except _failures() as error:
            raise CheckpointError(
                f"Cannot read the header of {shard} in {self.name}: {_first_line(error)}. Check the connection and try "
                f"again, or fetch the model first with `hf download {self.name}`."
            ) from error
        return {
            name: describe_tensor(snapshot / shard, name, one.dtype, one.shape, one.data_offsets[0])
            for name, one in header.items()
        }

    def keep(self, snapshot: Path) -> None:
        """Make a snapshot that has all its small files the one that `cached` gives."""
        present = [file for file in SMALL_FILES if (snapshot / file).exists()]
        with suppress(OSError):  # A cache that is shared and read-only still serves what it has.
            _replace(self._small_files(snapshot), json.dumps(present))
            if self.revision != snapshot.name:
                _replace(self._cache / "refs" / self.revision, snapshot.name)

    def cached(self) -> Path | None:
        """The revision's snapshot as the cache knows it, unless a small file is known to be missing."""
        from huggingface_hub import snapshot_download

        wanted = {"revision": self.revision, "allow_patterns": list(SMALL_FILES), "cache_dir": self._cache.parent}
        try:
            snapshot = Path(snapshot_download(self.name, local_files_only=True, **wanted))  # type: ignore[call-overload]
            # Other programs fill this cache too, and leave no such list.
            listed = json.loads(record.read_text()) if (record := self._small_files(snapshot)).exists() else []
        except (OSError, ValueError):
            return None
        return snapshot if all((snapshot / file).exists() for file in (CONFIG_FILE, *listed)) else None

    def _small_files(self, snapshot: Path) -> Path:
        return self._cache / "minimax-jax" / f"{snapshot.name}.json"

    def _look_up(self, snapshot: Path, file: str) -> bool | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        if (snapshot / file).exists():
            return True
        try:
            etag = get_hf_file_metadata(hf_hub_url(self.name, file, revision=snapshot.name), retry_on_errors=True).etag
        except _failures() as error:
            # Only a 404 means that there is no such file. To go on without a template, say, would change the prompts.
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404:
                return None
            raise self._failed(error) from error
        return (self._cache / "blobs" / (etag or "")).is_file()

    def _failed(self, error: BaseException) -> CheckpointError:
        return CheckpointError(
            f"Downloading {self.name} failed: {_first_line(error)}. Check the connection, the free disk space and, for "
            "a gated model, `hf auth login`. Then try again: finished files are kept."
        )


def _failures() -> tuple[type[Exception], ...]:
    import httpx2
    from huggingface_hub.errors import SafetensorsParsingError

    return httpx2.HTTPError, httpx2.InvalidURL, SafetensorsParsingError, OSError, RuntimeError, ValueError


def _replace(path: Path, text: str) -> None:
    """Other processes may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (scratch := path.with_name(f"{path.name}.{uuid.uuid4().hex}")).write_text(text)
    os.replace(scratch, path)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
