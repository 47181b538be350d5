"""Writing a small Hugging Face folder's weights as a shard for each layer, so that only one is in memory at a time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from convert.settings import write_json
from convert.shards import INDEX_FILE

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
    for number, tensors in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{count:05}.safetensors"
        (folder / file).write_bytes(safetensors.numpy.save(dict(tensors), metadata={"format": "pt"}))
        weight_map |= dict.fromkeys(tensors, file)
        total_size += sum(values.nbytes for values in tensors.values())
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
