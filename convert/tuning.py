"""The checkpoints that fine-tuning starts from and ends with. None of this reads a weight before it is wanted."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from convert.checkpoint import Checkpoint
from convert.hf.files import CONFIG_FILE, read_companions
from convert.io.files import StrPath, read_file
from convert.io.space import format_size
from convert.lora.adapters import AdaptedWeights, NewAdapter
from convert.lora.merging import MergedWeights, without_quantization
from convert.orbax.writing import save_checkpoint
from convert.tensors.weights import Overlay, Weights, fingerprint

logger = logging.getLogger(__name__)


def identify(checkpoint: Checkpoint) -> str:
    return fingerprint(checkpoint._weights)


def with_new_adapter(checkpoint: Checkpoint, source: StrPath, rank: int, seed: int) -> Checkpoint:
    """`source` is what the checkpoint was opened by. A Hub id gains the commit that its folder is named after."""
    local = os.path.isdir(os.path.expanduser(source))
    place = str(checkpoint.folder.resolve()) if local else f"{os.fspath(source)}@{checkpoint.folder.name}"
    adapter = NewAdapter(checkpoint.config, rank, seed)
    return replace(checkpoint, _weights=AdaptedWeights(checkpoint._weights, adapter, checkpoint.config, place))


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
    files = {CONFIG_FILE: read_file(checkpoint.folder / CONFIG_FILE), **read_companions(checkpoint.folder)}
    return without_quantization(files) if isinstance(checkpoint._weights, MergedWeights) else files


def save_tuned(checkpoint: Checkpoint, trained: Mapping[str, Any], destination: Path) -> None:
    """An adapter alone, if the checkpoint has one, and otherwise the whole model with these tensors replaced."""
    weights, files = checkpoint._weights, small_files(checkpoint)
    if isinstance(weights, AdaptedWeights):
        save_checkpoint(destination, Overlay(trained), files, weights.describe_base(destination))
    else:
        save_checkpoint(destination, Overlay(trained, weights), files)


def _size(weights: Weights) -> int:
    weights = weights.base if isinstance(weights, AdaptedWeights) else weights
    return sum(spec.nbytes for spec in (weights.tensors | weights.set_aside).values())
