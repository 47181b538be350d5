"""A model as its small files describe it, for work that needs no weights."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from convert.checkpoint import open_checkpoint
from convert.config.dialects import parse_config
from convert.config.generation import GenerationConfig, read_generation_config
from convert.config.model import ModelConfig
from convert.errors import CheckpointError
from convert.hf.files import read_config
from convert.hf.hub import locate_settings, refuse_revision
from convert.io.files import StrPath, is_bucket, read_json
from convert.lora.peft import is_peft
from convert.orbax.reading import check_small_files, is_orbax, read_manifest
from convert.quantizing.weights import quantized_config, requantized_tensors
from convert.tensors.repacking import Repacking
from convert.tensors.specs import TensorSpec
from convert.tensors.table import expected_tensors
from convert.tensors.vision import vision_tensors
from convert.tensors.weights import lengthened

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Metadata:
    config: ModelConfig
    tensors: Mapping[str, TensorSpec]
    generation: GenerationConfig
    folder: Path | None
    """Where the tokenizer would be, or None for a bare config file."""

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        """Of a bfloat16 release with this config."""
        return cls(config, expected_tensors(config), GenerationConfig(), None)

    def quantized(self) -> Self:
        """As it would be in FP8 blocks."""
        tensors = requantized_tensors(self.config, self.tensors, "fp8")
        return replace(self, config=quantized_config(self.config, "fp8"), tensors=tensors)

    def repacked(self) -> Self:
        """With its tensors as the model holds them."""
        return replace(self, tensors=Repacking(self.config, self.tensors).tensors | vision_tensors(self.config))

    def with_experts(self, counts: Mapping[str, int]) -> Self:
        return replace(self, tensors=lengthened(self.tensors, counts))


def open_metadata(source: StrPath, revision: str | None = None) -> Metadata:
    """Opens a folder, a Hub id or a config file, and downloads no weights.

    Where a folder has weights, their headers give the tensors. Otherwise they are those of a bfloat16 release.
    """
    if is_bucket(source) or is_peft(Path(os.path.expanduser(source))):
        checkpoint = open_checkpoint(source, revision=revision)
        return Metadata(checkpoint.config, checkpoint.tensors, checkpoint.generation, checkpoint.folder)
    if os.path.isfile(path := Path(os.path.expanduser(source))):
        refuse_revision(path, revision)
        if path.suffix != ".json":
            raise CheckpointError(f"{path} is not a JSON file. Give a config.json, its folder or a Hub id.")
        return Metadata.of(parse_config(read_json(path)))

    folder = locate_settings(source, revision)
    if is_orbax(folder):
        check_small_files(folder, read_manifest(folder))
    config, generation = read_config(folder), read_generation_config(folder)
    if is_orbax(folder) or any(folder.glob("*.safetensors")):
        try:
            checkpoint = open_checkpoint(folder)
            return Metadata(checkpoint.config, checkpoint.tensors, generation, folder)
        except CheckpointError as error:
            logger.warning("Going by the config alone, because the weights would not load. %s", error)
    return Metadata(config, expected_tensors(config), generation, folder)
