"""From any checkpoint back to the released Hugging Face layout, a shard at a time."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convert.checkpoint import open_checkpoint
from convert.config.model import ModelConfig
from convert.hf.writing import write_shards
from convert.io.files import StrPath
from convert.io.space import format_size, require_space
from convert.io.staging import check_destination, resolve_destination, staged, write_durably, writing_to
from convert.io.workers import Progress, workers
from convert.lora.adapters import AdaptedWeights
from convert.tensors.names import full_name, is_stacked
from convert.tensors.specs import TensorSpec
from convert.tensors.weights import Weights, whole
from convert.tuning import merged, small_files

SHARD_BYTES = 2 * 10**9
"""A shard is built in memory. One that holds a single tensor may be larger."""

logger = logging.getLogger(__name__)


class _Released(NamedTuple):
    """One Hugging Face tensor: a stored one, or one expert's part of it."""

    name: str
    spec: TensorSpec
    stored: str
    expert: int | None

    def read(self, weights: Weights) -> np.ndarray:
        experts = () if self.expert is None else (slice(self.expert, self.expert + 1),)
        return np.asarray(weights.read(self.stored, (*experts, *whole(self.spec))), order="C").reshape(self.spec.shape)


def export_checkpoint(
    source: StrPath, destination: StrPath, *, revision: str | None = None, progress: Progress | None = None
) -> Path:
    """Writes a checkpoint as a Hugging Face folder, with any adapter merged, and returns its path.

    With no adapter, every tensor comes back bit for bit. The destination must not exist, and appears only when it is
    whole. `progress` is called with the bytes written so far and the total.
    """
    destination, report = resolve_destination(destination), progress or (lambda done, total: None)
    with writing_to(destination):
        check_destination(destination)
    checkpoint = open_checkpoint(source, revision=revision)
    if isinstance(checkpoint._weights, AdaptedWeights):
        checkpoint = merged(checkpoint, "Merging the adapter")
    weights = checkpoint._weights
    shards = _in_shards(_released(checkpoint.config, weights))
    done, total = 0, sum(tensor.spec.nbytes for shard in shards for tensor in shard)
    require_space({"the result": (destination, total)})
    logger.info("Exporting %s in %d shard(s)", format_size(total), len(shards))

    def read(shard: list[_Released]) -> dict[str, np.ndarray]:
        nonlocal done
        report(done, total)
        done += sum(tensor.spec.nbytes for tensor in shard)
        return dict(pool.map(lambda tensor: (tensor.name, tensor.read(weights)), shard))

    with staged(destination) as folder, workers() as pool:
        folder.mkdir()
        write_shards(folder, map(read, shards), len(shards))
        for name, contents in small_files(checkpoint).items():
            write_durably(folder / name, contents)
        report(done, total)
    return destination


def _released(config: ModelConfig, weights: Weights) -> list[_Released]:
    """Where a tensor was also set aside, that copy has the shape that the source gave it."""
    stored = {full_name(config, name): (name, spec) for name, spec in weights.tensors.items()}
    stored |= {name: (name, spec) for name, spec in weights.set_aside.items()}
    tensors = []
    for full, (name, spec) in stored.items():
        if not is_stacked(full):
            tensors.append(_Released(full, spec, name, None))
            continue
        part = TensorSpec(spec.shape[1:], spec.dtype)
        tensors += [_Released(full.replace(".experts.", f".experts.{e}."), part, name, e) for e in range(spec.shape[0])]
    return tensors


def _in_shards(tensors: list[_Released]) -> list[list[_Released]]:
    from huggingface_hub import split_state_dict_into_shards_factory as split

    named = {tensor.name: tensor for tensor in tensors}
    sizes: Any = {"get_storage_size": lambda tensor: tensor.spec.nbytes, "max_shard_size": SHARD_BYTES}
    files = split(named, filename_pattern="{suffix}", **sizes).filename_to_tensors
    return [[named[name] for name in names] for names in files.values()]
