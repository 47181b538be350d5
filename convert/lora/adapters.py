"""LoRA adapters. An adapted matrix [out, in] is worth `weight + lora_b @ lora_a`, with no further scale."""

import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from convert.config.model import ModelConfig
from convert.errors import CheckpointError
from convert.io.files import is_bucket
from convert.tensors.names import is_projection
from convert.tensors.shapes import weight_shapes
from convert.tensors.specs import Index, TensorSpec
from convert.tensors.weights import Weights

LORA_A, LORA_B = "lora_a", "lora_b"


def is_adapter(name: str) -> bool:
    return name.endswith((LORA_A, LORA_B))


def is_indexer(name: str) -> bool:
    """These only choose blocks, and a choice has no gradient."""
    return ".index_" in name


def adapter_tensors(config: ModelConfig, rank: int) -> dict[str, TensorSpec]:
    """A pair for every projection, and for each expert's matrices."""
    tensors, dtype = {}, np.dtype(np.float32)
    for name, shape in weight_shapes(config, with_head=False).items():
        if is_projection(name) and not is_indexer(name):
            (*experts, rows, columns), module = shape, name.removesuffix("weight")
            tensors[module + LORA_A] = TensorSpec((*experts, rank, columns), dtype)
            tensors[module + LORA_B] = TensorSpec((*experts, rows, rank), dtype)
    return tensors


def adapter_rank(tensors: Mapping[str, TensorSpec]) -> int | None:
    return next((spec.shape[-2] for name, spec in tensors.items() if name.endswith(LORA_A) and spec.shape[1:]), None)


class NewAdapter:
    """One that changes nothing yet. Its values depend on the seed and their names alone, and not on the mesh."""

    def __init__(self, config: ModelConfig, rank: int, seed: int) -> None:
        self.tensors, self._seed = adapter_tensors(config, rank), seed
        self.set_aside: dict[str, TensorSpec] = {}

    def read(self, name: str, index: Index) -> np.ndarray:
        shape = self.tensors[name].shape
        if name.endswith(LORA_B):
            return np.zeros(shape, np.float32)[index].copy()
        uniform = np.random.default_rng([self._seed, zlib.crc32(name.encode())]).random(shape, np.float32)
        return (2 * uniform[index] - 1) / math.sqrt(shape[-1])


class AdaptedWeights:
    """A base model's tensors and an adapter's, side by side. `place` is the base's absolute path or its Hub id."""

    def __init__(self, base: Weights, adapter: Weights, config: ModelConfig, place: str) -> None:
        if adapter.tensors != adapter_tensors(config, adapter_rank(adapter.tensors) or 0):
            raise CheckpointError("The adapter's tensors are not those that config.json implies. Copy it again.")
        self.base, self.adapter, self.place = base, adapter, place
        self.tensors, self.set_aside = base.tensors | adapter.tensors, base.set_aside

    def read(self, name: str, index: Index) -> np.ndarray:
        return (self.adapter if is_adapter(name) else self.base).read(name, index)

    def places(self, folder: Path) -> list[str]:
        """For the manifest of an adapter in `folder`, which can then be moved with its base or without it."""
        places = [self.place]
        if os.path.isabs(self.place):
            places.insert(0, os.path.relpath(self.place, folder.resolve()))
        elif "@" in self.place and not is_bucket(self.place):
            # A Hub id with its commit. The commit can vanish while the weights stay, if the history is squashed.
            places.append(self.place.partition("@")[0])
        return places
