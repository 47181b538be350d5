"""From any checkpoint back to the released Hugging Face layout, a shard at a time."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convert.checkpoint import Checkpoint, open_checkpoint, split_place
from convert.config.model import ModelConfig
from convert.errors import CheckpointError
from convert.hf.bundled import bundled_bytes, copy_bundled, find_bundled
from convert.hf.code import without_missing_code
from convert.hf.files import CONFIG_FILE
from convert.hf.writing import write_shards
from convert.io.files import StrPath, encode_json, is_bucket
from convert.io.space import format_size, require_space
from convert.io.staging import (
    check_destination,
    remove_abandoned,
    resolve_destination,
    staged,
    write_durably,
    writing_to,
)
from convert.io.workers import Progress, workers
from convert.lora.adapters import AdaptedWeights
from convert.lora.peft import peft_files
from convert.orbax.buckets import Bucket
from convert.orbax.reading import check_bundled_files
from convert.tensors.names import full_name, is_stacked
from convert.tensors.specs import FP8, TensorSpec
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
    source: StrPath,
    destination: StrPath,
    *,
    revision: str | None = None,
    progress: Progress | None = None,
    peft: bool = False,
) -> Path:
    """Writes a checkpoint as a Hugging Face folder, with any adapter merged, and returns its path.

    With no adapter, every tensor comes back bit for bit. The destination must not exist, and appears only when it is
    whole. `progress` is called with the bytes written so far and the total.
    With `peft`, an adapter is written alone, as peft has it.
    """
    destination, report = resolve_destination(destination), progress or (lambda done, total: None)
    with writing_to(destination):
        check_destination(destination)
        remove_abandoned(destination)
    checkpoint = open_checkpoint(source, revision=revision)
    if peft:
        return _export_adapter(checkpoint, source, destination)
    if isinstance(checkpoint._weights, AdaptedWeights):
        checkpoint = merged(checkpoint, "Merging the adapter")
    weights = checkpoint._weights
    files = without_missing_code(small_files(checkpoint))
    files[CONFIG_FILE] = _with_skip_list(files[CONFIG_FILE], checkpoint.config, weights)
    shards = _in_shards(_released(checkpoint.config, weights))
    done, total = 0, sum(tensor.spec.nbytes for shard in shards for tensor in shard)
    source = Bucket(source).with_bundled() if is_bucket(source) else source
    check_bundled_files(checkpoint.folder)
    bundled = find_bundled(source, checkpoint.folder)
    require_space({"the result": (destination, total + bundled_bytes(bundled))})
    logger.info("Exporting %s in %d shard(s)", format_size(total), len(shards))

    def read(shard: list[_Released]) -> dict[str, np.ndarray]:
        nonlocal done
        report(done, total)
        done += sum(tensor.spec.nbytes for tensor in shard)
        return dict(pool.map(lambda tensor: (tensor.name, tensor.read(weights)), shard))

    with staged(destination) as folder, workers() as pool:
        folder.mkdir()
        write_shards(folder, map(read, shards), len(shards))
        for name, contents in files.items():
            write_durably(folder / name, contents)
        copy_bundled(bundled, folder)
        report(done, total)
    return destination


def _export_adapter(checkpoint: Checkpoint, source: StrPath, destination: Path) -> Path:
    if not isinstance(weights := checkpoint._weights, AdaptedWeights):
        raise CheckpointError(f"{source} is a whole model, and has no adapter to give peft. Leave that option out.")
    with staged(destination) as folder:
        folder.mkdir()
        for name, contents in peft_files(weights.adapter, checkpoint.config, *split_place(weights.place)).items():
            write_durably(folder / name, contents)
    return destination


def _with_skip_list(contents: bytes, config: ModelConfig, weights: Weights) -> bytes:
    """Other engines take each matrix of an FP8 model for a quantized one, unless its config lists it."""
    raw = json.loads(contents)
    settings = raw.get("quantization_config") or {}
    if (
        settings.get("quant_method") not in ("fp8", "mxfp8")
        or settings.get("modules_to_not_convert")
        or settings.get("ignored_layers")
    ):
        return contents
    matrices = [name for name, spec in weights.tensors.items() if name.endswith(".weight") and len(spec.shape) > 1]
    plain = [full_name(config, name) for name in matrices if weights.tensors[name].dtype != FP8]
    plain += [name for name, spec in weights.set_aside.items() if name.endswith(".weight") and len(spec.shape) == 2]
    settings["modules_to_not_convert"] = sorted({"lm_head", *(name.removesuffix(".weight") for name in plain)})
    return encode_json(raw)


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
