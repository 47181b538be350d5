"""What a conversion will write and whether it can, from the source's headers alone."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from convert.config.generation import read_generation_config
from convert.hf.code import read_small_files
from convert.hf.files import with_quantization
from convert.hf.hub import Headers
from convert.hf.shards import ShardTensor
from convert.hf.weights import HuggingFaceWeights, check_before_download
from convert.orbax.journal import Recipe
from convert.orbax.layout import METADATA_FILE, Layout
from convert.orbax.reading import SET_ASIDE, STATE
from convert.quantizing.weights import QUANTIZERS, Quantize, QuantizedWeights
from convert.tensors.specs import TensorSpec
from convert.tensors.weights import Weights

_BLOCK_BYTES = 4096
_SAMPLE_BYTES = 2**16


@dataclass(frozen=True)
class ArrayPlan:
    """A source whose names, shapes and dtypes are right, and the checkpoint that it makes."""

    weights: Weights
    layouts: Mapping[str, Layout]
    """Each array, by its path within the checkpoint."""
    files: Mapping[str, bytes]
    """The config, the tokenizer and the other small files."""
    recipe: Recipe

    def whole_arrays(self, folder: Path, listed: Mapping[str, str]) -> dict[str, str]:
        """Those of a journal's arrays whose files are still all there."""

        def is_whole(path: str) -> bool:
            sizes = _file_sizes(self.layouts[path]).items()
            return all((file := folder / path / name).is_file() and file.stat().st_size == size for name, size in sizes)

        return {path: listed[path] for path in self.layouts if path in listed and is_whole(path)}

    def disk_bytes(self) -> int:
        """The result's size, allowing a block for each file's last, each folder, and each array's stand-in."""
        sizes = [size for layout in self.layouts.values() for size in _file_sizes(layout).values()]
        sizes += map(len, self.files.values())
        return sum(sizes) + _BLOCK_BYTES * (len(sizes) + 4 * len(self.layouts))


def plan_arrays(headers: Headers, quantize: Quantize | None) -> ArrayPlan:
    origin = headers.folder
    config = check_before_download(origin)
    weights: Weights = HuggingFaceWeights(headers.tensors, config)
    read_generation_config(origin)  # A fault here would otherwise surface only on loading the result.
    files = read_small_files(origin)
    if quantize:
        weights = QuantizedWeights(weights, config, quantize)
        files = with_quantization(files, QUANTIZERS[quantize].config)

    layouts = choose_layouts(weights.tensors, weights.set_aside)
    digest = hashlib.sha256(b"".join(path.encode() + layouts[path].metadata() for path in sorted(layouts)))
    return ArrayPlan(weights, layouts, files, Recipe(quantize, fingerprints(headers), digest.hexdigest()))


def choose_layouts(tensors: Mapping[str, TensorSpec], set_aside: Mapping[str, TensorSpec]) -> dict[str, Layout]:
    groups = {STATE: tensors, SET_ASIDE: set_aside}
    return {f"{group}/{name}": Layout.choose(spec) for group in groups for name, spec in groups[group].items()}


def fingerprints(headers: Headers) -> dict[str, str | None]:
    """Something for each shard that changes when it does. Hashing all its bytes would take as long as converting."""
    tensors: dict[Path, dict[str, ShardTensor]] = defaultdict(dict)
    for name, tensor in headers.tensors.items():
        tensors[tensor.path][name] = tensor
    return {os.path.relpath(path, headers.folder): _fingerprint(path, sorted(tensors[path])) for path in tensors}


def _fingerprint(shard: Path, names: list[str]) -> str | None:
    try:
        with shard.open("rb") as file:
            status, start = os.fstat(file.fileno()), file.read(_SAMPLE_BYTES)
            file.seek(max(status.st_size - _SAMPLE_BYTES, 0))
            described = repr((status.st_size, status.st_mtime_ns, names)).encode()
            return hashlib.sha256(described + start + file.read()).hexdigest()
    except FileNotFoundError:
        return None


def _file_sizes(layout: Layout) -> dict[str, int]:
    return {METADATA_FILE: len(layout.metadata())} | {piece.file: piece.file_size for piece in layout.pieces()}
