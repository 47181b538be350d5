"""Writing a Hugging Face folder's weights, with one shard in memory at a time."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from convert.hf.shards import INDEX_FILE
from convert.io.files import encode_json
from convert.io.staging import sync, write_durably

_LAYER = re.compile(r"model\.layers\.\d+")


def by_layer(names: Iterable[str]) -> dict[str | None, list[str]]:
    """The tensors under each layer's prefix, and under None those of no layer."""
    groups = defaultdict(list)
    for name in sorted(names):
        groups[layer[0] if (layer := _LAYER.match(name)) else None].append(name)
    return groups


def write_shards(folder: Path, shards: Iterable[Mapping[str, np.ndarray]], count: int) -> None:
    weight_map: dict[str, str] = {}
    total_size = 0
    numbers = itertools.count(1)  # `enumerate` would keep the last shard alive.
    for tensors in shards:
        file = f"model-{next(numbers):05}-of-{count:05}.safetensors"
        _save(folder / file, dict(tensors))
        weight_map |= dict.fromkeys(tensors, file)
        total_size += sum(values.nbytes for values in tensors.values())
        del tensors  # or it would stay while the next is made
    write_durably(folder / INDEX_FILE, encode_json({"metadata": {"total_size": total_size}, "weight_map": weight_map}))


def _save(path: Path, tensors: dict[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    # The library makes the file for its owner alone.
    path.chmod(path.parent.stat().st_mode & 0o666)
    sync(path)
