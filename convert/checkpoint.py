"""An open checkpoint, whichever format it is in."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import jax
import numpy as np

from convert.config import ModelConfig
from convert.dialects import parse_config
from convert.generation import GenerationSettings, read_generation_settings
from convert.hub import locate
from convert.huggingface import HuggingFaceWeights, read_raw_config
from convert.shards import read_headers, read_weight_map
from convert.stored import OrbaxWeights, is_orbax, read_manifest
from convert.tensors import Index, TensorSpec, check_names

# One thread cannot keep a fast disk busy.
_READERS = 8


class Weights(Protocol):
    """The model's tensors on disk, under their stored names."""

    tensors: dict[str, TensorSpec]

    def read(self, name: str, index: Index) -> np.ndarray:
        """One box of a tensor, in memory of its own."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose config and tensors agree. No weights are read until `read` asks for them."""

    config: ModelConfig
    generation: GenerationSettings
    folder: Path
    """Holds the tokenizer and the chat template, if there are any, under their Hugging Face names."""
    _weights: Weights = field(repr=False)

    @property
    def tensors(self) -> Mapping[str, TensorSpec]:
        return self._weights.tensors

    def read(self, shardings: Mapping[str, jax.sharding.Sharding]) -> dict[str, jax.Array]:
        """Loads the named tensors in their stored dtypes. Each device is given only its own slice."""
        with ThreadPoolExecutor(_READERS) as pool:
            return {name: self._read(name, sharding, pool) for name, sharding in shardings.items()}

    def _read(self, name: str, sharding: jax.sharding.Sharding, pool: Executor) -> jax.Array:
        """Host memory holds one tensor at most, since devices that hold the same slice share one read."""
        shape = self.tensors[name].shape

        def bounds(index: Index | None) -> tuple[range, ...]:
            """Slices can be spelled in several ways, and cannot be hashed before Python 3.12."""
            assert index is not None
            return tuple(range(size)[axis] for size, axis in zip(shape, index, strict=True))

        boxes = {bounds(index) for index in sharding.addressable_devices_indices_map(shape).values()}
        reads = {
            box: pool.submit(self._weights.read, name, tuple(slice(axis.start, axis.stop) for axis in box))
            for box in boxes
        }
        return jax.make_array_from_callback(shape, sharding, lambda index: reads[bounds(index)].result())


def open_checkpoint(
    source: str | os.PathLike[str], *, before_download: Callable[[ModelConfig], object] = lambda config: None
) -> Checkpoint:
    """Opens an Orbax folder, a Hugging Face folder or a Hub id, checking every tensor's name, shape and dtype.

    For a Hub id, `before_download` is shown the config, and may raise to refuse the model's weights.
    """
    folder = locate(source, lambda folder: before_download(check_before_download(folder)))
    # The manifest comes first, since a newer format may have a config that this version would misjudge.
    manifest = read_manifest(folder) if is_orbax(folder) else None
    config = parse_config(read_raw_config(folder))
    weights = OrbaxWeights(folder, manifest, config) if manifest else HuggingFaceWeights(read_headers(folder), config)
    return Checkpoint(config, read_generation_settings(folder), folder, weights)


def check_before_download(folder: Path) -> ModelConfig:
    """Checks all that the config and the index can tell."""
    config = parse_config(read_raw_config(folder))
    if weight_map := read_weight_map(folder):
        check_names(config, weight_map)
    return config
