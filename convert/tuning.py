"""The checkpoints that fine-tuning starts from and ends with. None of this reads a weight before it is wanted."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from convert.checkpoint import Checkpoint, place_of
from convert.config.model import ModelConfig
from convert.hf.code import read_small_files
from convert.hf.files import CONFIG_FILE, with_quantization
from convert.io.files import StrPath, encode_json
from convert.io.space import format_size
from convert.lora.adapters import AdaptedWeights, NewAdapter, is_adapter
from convert.lora.merging import MergedWeights
from convert.orbax.identity import tensor_checksums
from convert.orbax.writing import save_checkpoint
from convert.tensors.vision import VISION
from convert.tensors.weights import Overlay, Weights

logger = logging.getLogger(__name__)


def identify(checkpoint: Checkpoint) -> dict[str, str]:
    """A checksum of every tensor that is stored for it, an adapter's included."""
    weights = checkpoint._weights
    weights = weights.source if isinstance(weights, MergedWeights) else weights
    parts = [weights.base, weights.adapter] if isinstance(weights, AdaptedWeights) else [weights]
    return {name: checksum for part in parts for name, checksum in tensor_checksums(part).items()}


def with_new_adapter(checkpoint: Checkpoint, source: StrPath, rank: int, seed: int) -> Checkpoint:
    """`source` is what the checkpoint was opened by."""
    place = place_of(source, checkpoint.folder)
    adapter = NewAdapter(checkpoint.config, rank, seed)
    return replace(checkpoint, _weights=AdaptedWeights(checkpoint._weights, adapter, checkpoint.config, place))


def without_adapter(checkpoint: Checkpoint) -> Checkpoint:
    weights = checkpoint._weights
    return replace(checkpoint, _weights=weights.base) if isinstance(weights, AdaptedWeights) else checkpoint


def merged(checkpoint: Checkpoint, reason: str) -> Checkpoint:
    """With any adapter merged and nothing quantized. If that changes the size, it is logged with the reason."""
    weights = MergedWeights(checkpoint._weights, checkpoint.config)
    if weights.quantized:
        sizes = (format_size(_size(each)) for each in (checkpoint._weights, weights))
        logger.warning(
            "%s turns the quantized weights into bfloat16, so the model grows from %s to %s.", reason, *sizes
        )
    return replace(checkpoint, config=weights.config, _weights=weights)


def small_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """The config, the tokenizer and the others, to go with these weights."""
    files = read_small_files(checkpoint.folder)
    return with_quantization(files, None) if isinstance(checkpoint._weights, MergedWeights) else files


def save_tuned(
    checkpoint: Checkpoint,
    identity: Mapping[str, str],
    trained: Mapping[str, Any],
    dtypes: Mapping[str, Any],
    destination: Path,
) -> None:
    """An adapter alone, if the checkpoint has one, and otherwise the whole model with the trained tensors replaced.

    `identity` is what `identify` gave before training. `dtypes` are those that the model computes with, and so the ones
    in which it gives the loss that was measured.
    """
    weights, files = checkpoint._weights, small_files(checkpoint)
    if isinstance(weights, AdaptedWeights):
        checksums = {name: identity[name] for name in weights.base.tensors}
        base = {"places": weights.places(destination), "checksums": checksums}
        save_checkpoint(destination, Overlay(trained), files, base)
    else:
        files[CONFIG_FILE] = _with_dtype(files[CONFIG_FILE], np.dtype(dtypes["embed_tokens.weight"]).name)
        save_checkpoint(destination, Overlay(trained, weights, dtypes), files)


def save_adapter(destination: Path, checkpoint: Checkpoint, place: str, factors: Mapping[str, Any]) -> None:
    """For the checkpoint that `place` opens, or for its base if that is an adapter."""
    weights, base = checkpoint._weights, without_adapter(checkpoint)
    place = weights.place if isinstance(weights, AdaptedWeights) else place
    adapted = replace(base, _weights=AdaptedWeights(base._weights, Overlay(factors), base.config, place))
    save_tuned(adapted, identify(base), factors, {}, destination)


def save_whole(
    destination: Path,
    config: ModelConfig,
    arrays: Mapping[str, Any],
    base: Checkpoint | None,
    files: Mapping[str, bytes],
    dtype: str,
) -> None:
    """`arrays` have the names of a loaded model's, and any adapter among them is merged. `base` has all the rest."""
    weights: Weights = Overlay(arrays, base._weights if base else None, aside=VISION)
    if any(map(is_adapter, arrays)):
        weights, files = MergedWeights(weights, config), with_quantization(files, None)
    save_checkpoint(destination, weights, {**files, CONFIG_FILE: _with_dtype(files[CONFIG_FILE], dtype)})


def _with_dtype(config: bytes, dtype: str) -> bytes:
    """transformers would cast an export back to the dtype that its config names."""
    raw = json.loads(config)
    sections = (raw, raw.get("text_config") or {})
    stale = [(each, key) for each in sections for key in ("dtype", "torch_dtype") if each.get(key, dtype) != dtype]
    for section, key in stale:
        section[key] = dtype
    return encode_json(raw) if stale else config


def _size(weights: Weights) -> int:
    weights = weights.base if isinstance(weights, AdaptedWeights) else weights
    return sum(spec.nbytes for spec in (weights.tensors | weights.set_aside).values())
