"""The safetensors shards of a Hugging Face folder, read lazily.

The `safetensors` library checks each header. The bytes are read here, since its NumPy reader has no FP8.
"""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import ml_dtypes
import numpy as np
import safetensors

from convert.errors import CheckpointError, first_few
from convert.io.files import LFS_POINTER, lfs_pointer_error, read_json
from convert.tensors.specs import Index, TensorSpec

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
    "BOOL": np.bool_,
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShardTensor:
    """Where one tensor's bytes lie."""

    path: Path
    offset: int
    """From the end of the shard's header, so that it is known before the shard is downloaded."""
    spec: TensorSpec

    def read(self) -> np.ndarray:
        out = np.empty(self.spec.shape, self.spec.dtype)
        self.read_into(out, (slice(None),) * out.ndim)
        return out

    def read_into(self, out: np.ndarray, index: Index) -> None:
        """Copies one box of the tensor into `out`, which is contiguous."""
        shape, dtype = self.spec.shape, self.spec.dtype
        try:
            with self.path.open("rb") as file:
                start = 8 + int.from_bytes(file.read(8), "little") + self.offset
                if out.shape[1:] == shape[1:]:
                    first_row = (index[0].start or 0) if index else 0
                    file.seek(start + first_row * math.prod(shape[1:]) * dtype.itemsize)
                    if file.readinto(out.reshape(-1).view(np.uint8).data) != out.nbytes:
                        raise ValueError("it has been cut short since it was opened")
                else:
                    # A mapping touches only the pages that hold these columns.
                    out[...] = np.memmap(file, dtype, "r", start, shape)[index]
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Cannot read {self.path}: {error}. Restore it or download it again.") from error


def read_weight_map(folder: Path) -> dict[str, str] | None:
    """The shard of each tensor, or None if the folder has no index."""
    if not (folder / INDEX_FILE).exists():
        return None
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise CheckpointError(f"{folder / INDEX_FILE} has no weight_map from tensors to files. Download it again.")
    for shard in set(weight_map.values()):
        # The name is judged, not where it resolves to: in the Hub's cache every shard is a link out of its folder.
        # Windows' rules know both kinds of separator, and drives.
        path = PureWindowsPath(shard)
        if path.anchor or ".." in path.parts:
            raise CheckpointError(
                f"{folder / INDEX_FILE} names the shard {shard!r}, which lies outside its folder. "
                "Get the checkpoint from a source that you trust."
            )
        if path.suffix != ".safetensors" or "\0" in shard:
            raise CheckpointError(
                f"{folder / INDEX_FILE} names the shard {shard!r}, which is not a .safetensors file. "
                "Save the weights as safetensors."
            )
    return weight_map


def read_headers(folder: Path, remote: Mapping[str, dict[str, ShardTensor]] = {}) -> dict[str, ShardTensor]:
    """Finds every tensor of a checkpoint without reading any. `remote` has the headers of shards yet to be fetched."""
    weight_map = read_weight_map(folder)
    if weight_map is None:
        if not (remote or (folder / SINGLE_FILE).exists()):
            raise _no_weights(folder)
        return remote[SINGLE_FILE] if remote else read_header(folder / SINGLE_FILE)

    names_by_shard = defaultdict(list)
    for name, shard in weight_map.items():
        names_by_shard[shard].append(name)
    if missing := sorted(shard for shard in names_by_shard.keys() - remote if not (folder / shard).exists()):
        raise CheckpointError(f"{folder} is missing {first_few(missing)}, named in its index. Finish the download.")

    tensors: dict[str, ShardTensor] = {}
    for shard, names in names_by_shard.items():
        header = remote[shard] if shard in remote else read_header(folder / shard)
        if absent := [name for name in names if name not in header]:
            raise CheckpointError(
                f"{folder / shard} lacks tensors that the index places in it: {first_few(absent)}. Download both again."
            )
        if unlisted := [name for name in header if name not in weight_map]:
            logger.warning("Leaving out tensors of %s that the index does not list: %s", shard, first_few(unlisted))
        tensors |= {name: header[name] for name in names}
    return tensors


def _no_weights(folder: Path) -> CheckpointError:
    if any(folder.glob("*.safetensors")):
        return CheckpointError(f"{folder} has shards but no {INDEX_FILE} to list them. Download that file too.")
    if pickles := [path.name for path in sorted(folder.iterdir()) if path.suffix in (".bin", ".pt", ".pth")]:
        return CheckpointError(
            f"{folder} has only pickled weights ({first_few(pickles)}), which can run code and are never loaded. "
            "Save them as safetensors."
        )
    return CheckpointError(f"{folder} has no weights: neither {INDEX_FILE} nor {SINGLE_FILE}. Download them.")


def read_header(path: Path) -> dict[str, ShardTensor]:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
            if start == LFS_POINTER:
                raise lfs_pointer_error(path)
            # This proves that the header parses and that its tensors fill the file exactly.
            with safetensors.safe_open(path, "numpy"):
                length = int.from_bytes(start[:8], "little")
            file.seek(8)
            header = json.loads(file.read(length))
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}. Check the file.") from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Download it again.") from error

    header.pop("__metadata__", None)
    return {
        name: describe_tensor(path, name, entry["dtype"], entry["shape"], entry["data_offsets"][0])
        for name, entry in header.items()
    }


def describe_tensor(path: Path, name: str, dtype: str, shape: list[int], offset: int) -> ShardTensor:
    """One entry of a shard's header."""
    if dtype not in _DTYPES:
        raise CheckpointError(
            f"{name} in {path} has the dtype {dtype}, which is not supported. "
            "Use a checkpoint in BF16, F16 or F32, or one quantized to FP8 (F8_E4M3) or to 4 bits."
        )
    return ShardTensor(path, offset, TensorSpec(tuple(shape), np.dtype(_DTYPES[dtype])))
