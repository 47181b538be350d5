"""From any checkpoint back to the released Hugging Face layout, a shard at a time."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from convert.adapters import AdaptedWeights
from convert.checkpoint import open_checkpoint
from convert.config import ModelConfig
from convert.names import full_name, is_stacked
from convert.settings import encode_json
from convert.shards import INDEX_FILE
from convert.staging import check_destination, resolve_destination, staged, sync, write_durably, writing_to
from convert.survey import format_size, require_space
from convert.tensors import TensorSpec
from convert.tuning import small_files, widened
from convert.weights import Weights, whole
from convert.workers import Progress, workers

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
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    revision: str | None = None,
    progress: Progress | None = None,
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
        checkpoint = widened(checkpoint, "Merging the adapter")
    weights = checkpoint._weights
    shards = list(_in_shards(_released(checkpoint.config, weights)))
    done, total = 0, sum(tensor.spec.nbytes for shard in shards for tensor in shard)
    require_space({"the result": (destination, total)})
    logger.info("Exporting %s in %d shard(s)", format_size(total), len(shards))

    with staged(destination) as folder, workers() as pool:
        folder.mkdir()
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, start=1):
            report(done, total)
            names, file = [tensor.name for tensor in shard], f"model-{number:05}-of-{len(shards):05}.safetensors"
            _save(folder / file, dict(zip(names, pool.map(lambda tensor: tensor.read(weights), shard), strict=True)))
            weight_map |= dict.fromkeys(names, file)
            done += sum(tensor.spec.nbytes for tensor in shard)
        index = encode_json({"metadata": {"total_size": total}, "weight_map": weight_map})
        for name, contents in {**small_files(checkpoint), INDEX_FILE: index}.items():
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


def _in_shards(tensors: list[_Released]) -> Iterator[list[_Released]]:
    shard: list[_Released] = []
    size = 0
    for tensor in tensors:
        if shard and size + tensor.spec.nbytes > SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard.append(tensor)
        size += tensor.spec.nbytes
    yield shard


def _save(path: Path, tensors: dict[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    # The library makes the file for its owner alone.
    path.chmod(path.parent.stat().st_mode & 0o666)
    sync(path)
