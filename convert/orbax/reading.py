"""The converted format, and reading it. `docs/formats.md` describes the layout."""

import functools
import hashlib
import os
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import tensorstore

from convert.config.json_object import JsonObject
from convert.config.model import ModelConfig
from convert.errors import CheckpointError
from convert.hf.bundled import BUNDLED
from convert.hf.files import COMPANION_FILES, CONFIG_FILE
from convert.io.files import encode_json, read_json
from convert.io.staging import write_durably
from convert.io.workers import workers
from convert.orbax.journal import JOURNAL_FILE, is_partial
from convert.orbax.layout import METADATA_FILE, Layout, Piece, checksum
from convert.tensors.specs import Index, TensorSpec
from convert.tensors.table import check_stored_tensors

FORMAT_VERSION = 3
"""Version 2 adds adapters, and 3 their bases' checksums. A whole model is still written as version 1."""
MANIFEST_FILE = "minimax-jax.json"

# Orbax calls these checkpointables. The first has the name that `ocp.load` looks for.
STATE = "state"
SET_ASIDE = "set_aside"

_MARKERS = (MANIFEST_FILE, JOURNAL_FILE, "orbax.checkpoint", "_CHECKPOINT_METADATA")
_ALIGNMENT = 64
_TENSOR_NAME = re.compile(r"\w[\w.]*")


def is_orbax(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _MARKERS)


def write_manifest(
    folder: Path, layouts: Mapping[str, Layout], checksums: Mapping[str, str], base: Mapping[str, Any] | None
) -> None:
    """Marks the checkpoint as whole, so this comes last. Both mappings are by path within the folder."""
    sizes: dict[str, dict[str, int]] = {STATE: {}, SET_ASIDE: {}}
    for path, layout in layouts.items():
        group, name = path.split("/")
        sizes[group][name] = sum(piece.file_size for piece in layout.pieces())
    head = {"format_version": 3, "base": base} if base else {"format_version": 1}
    write_durably(folder / MANIFEST_FILE, encode_json({**head, **sizes, "checksums": checksums}))


def read_manifest(folder: Path) -> JsonObject:
    if is_partial(folder):
        raise CheckpointError(f"{folder} is an unfinished conversion. To finish it, run the same command again.")
    if not (folder / MANIFEST_FILE).exists():
        raise CheckpointError(
            f"{folder} is an Orbax checkpoint with no {MANIFEST_FILE}, so it is unfinished or was written by another "
            "program. Convert the Hugging Face checkpoint again."
        )
    manifest = JsonObject(read_json(folder / MANIFEST_FILE), MANIFEST_FILE)
    if (version := manifest.integer("format_version")) > FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has format version {version}, and this minimax-jax reads up to version {FORMAT_VERSION}. "
            "Upgrade minimax-jax."
        )
    return manifest


def check_small_files(folder: Path, manifest: JsonObject) -> None:
    """The config, the tokenizer and the others that were written with the weights must be as they were."""
    _check_files(
        folder, manifest, lambda name: name in (CONFIG_FILE, *COMPANION_FILES) or re.fullmatch(r"\w+\.py", name)
    )


def check_bundled_files(folder: Path) -> None:
    """The same for the draft that came with the model, if the folder is a converted one."""
    if is_orbax(folder):
        _check_files(folder, read_manifest(folder), re.compile(rf"{BUNDLED}/\w[\w.-]*").fullmatch)


def _check_files(folder: Path, manifest: JsonObject, is_read: Callable[[str], object]) -> None:
    recorded = manifest.section("checksums")
    for name in filter(is_read, recorded):
        if file_checksum(folder / name) != recorded.get(name):
            raise CheckpointError(
                f"{folder / name} {'has changed' if (folder / name).exists() else 'has gone'} since the checkpoint was "
                f"written. Restore it or, if that was meant, delete its line under checksums in {MANIFEST_FILE}."
            )


def file_checksum(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


class StoredArray:
    """TensorStore reports every failure, of the disk or of a checksum, as a ValueError."""

    def __init__(self, path: Path, bucket: tensorstore.KvStore | None = None) -> None:
        self.path = path
        kvstore = tensorstore.KvStore.Spec({"driver": "file", "path": f"{path}/"}) if bucket is None else bucket
        # Every tile is stored even if it is all zeros, so a lost one is an error and never reads as zeros.
        store = tensorstore.open({"driver": "zarr3", "fill_missing_data_reads": False}, kvstore=kvstore).result()
        self._store, chunks = store, store.chunk_layout
        self.spec = TensorSpec(tuple(store.shape), store.dtype.numpy_dtype)
        tile, piece = (cast(tuple[int, ...], chunk.shape or ()) for chunk in (chunks.read_chunk, chunks.write_chunk))
        self.layout = Layout(self.spec, tile, piece)

    def read(self, index: Index) -> np.ndarray:
        """Into aligned memory, which a CPU device takes as it is where it would copy any other."""
        part = self._store[index]
        size = part.size * self.spec.dtype.itemsize
        room = np.empty(size + _ALIGNMENT, np.uint8)
        values = room[-room.ctypes.data % _ALIGNMENT :][:size].view(self.spec.dtype).reshape(part.shape)
        tensorstore.array(values, copy=False, write=True).write(part.translate_to[0]).result()
        return values

    @functools.cached_property
    def checksum(self) -> str:
        """From the CRCs in its files. With those that TensorStore checks, it shows that each tile is the right one."""

        def crcs(piece: Piece) -> bytes:
            with (self.path / piece.file).open("rb", buffering=0) as file:
                return piece.stored_crcs(file.fileno())

        with workers() as pool:
            # Starting a thread takes longer than one piece does.
            each = pool.map if len(pieces := list(self.layout.pieces())) > 1 else map
            return checksum((self.path / METADATA_FILE).read_bytes(), each(crcs, pieces))

    def bytes_on_disk(self) -> int:
        """The size of all pieces together. Raises OSError if one is missing."""
        return sum((self.path / piece.file).stat().st_size for piece in self.layout.pieces())


class OrbaxWeights:
    """The arrays of a converted checkpoint, checked against its manifest and, if one is given, a config."""

    def __init__(self, folder: Path, manifest: JsonObject, config: ModelConfig | None) -> None:
        groups = [self._open_group(folder, manifest, group) for group in (STATE, SET_ASIDE)]
        self.arrays = groups[1] | groups[0]
        recorded, self._checking = manifest.section("checksums"), threading.Lock()
        self.checksums = {name: recorded.get(f"{each.path.parent.name}/{name}") for name, each in self.arrays.items()}
        tensors, self.set_aside = ({name: array.spec for name, array in group.items()} for group in groups)
        self.tensors = check_stored_tensors(config, tensors) if config else tensors

    def read(self, name: str, index: Index) -> np.ndarray:
        array = self.arrays[name]
        try:
            values = array.read(index)
            with self._checking:  # or every reader of an array would work out its checksum
                found = array.checksum
        except (OSError, ValueError) as error:
            raise damaged(array.path, "its data is unreadable or fails its checksum") from error
        if found != self.checksums[name]:
            raise damaged(array.path, "it fails its checksum, so its files are not those that were written")
        return values

    def _open_group(self, folder: Path, manifest: JsonObject, group: str) -> dict[str, StoredArray]:
        arrays = {}
        for name in tensor_names(folder, manifest, group):
            path = folder / group / name
            try:
                arrays[name] = StoredArray(path)
                size = arrays[name].bytes_on_disk()
            except OSError as error:
                raise damaged(path, f"its file {Path(error.filename).name} is missing") from error
            except ValueError as error:
                raise damaged(path, "its zarr.json is missing or unreadable") from error
            if size != (written := manifest.section(group).integer(name, minimum=0)):
                raise damaged(path, f"it has {size:,} bytes where {written:,} were written")
        return arrays


def tensor_names(folder: Path, manifest: JsonObject, group: str) -> list[str]:
    for name in (names := list(manifest.section(group))):
        if not _TENSOR_NAME.fullmatch(name):
            raise damaged(folder / MANIFEST_FILE, f"{name!r} is not a tensor's name")
    return names


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {cause}. Copy or convert the checkpoint again.")
