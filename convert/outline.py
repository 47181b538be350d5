"""A model as its small files describe it, for work that needs no weights."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from convert.checkpoint import open_checkpoint
from convert.config import ModelConfig
from convert.dialects import parse_config
from convert.errors import CheckpointError
from convert.generation import GenerationSettings, read_generation_settings
from convert.hub import locate_settings, refuse_revision
from convert.huggingface import read_raw_config
from convert.settings import read_json
from convert.stored import is_orbax
from convert.tensors import TensorSpec, expected_tensors

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outline:
    config: ModelConfig
    tensors: Mapping[str, TensorSpec]
    generation: GenerationSettings
    folder: Path | None
    """Where the tokenizer would be, or None for a bare config file."""


def open_outline(source: str | os.PathLike[str], revision: str | None = None) -> Outline:
    """Opens a folder, a Hub id or a config file, and downloads no weights.

    Where a folder has weights, their headers give the tensors. Otherwise they are those of a bfloat16 release.
    """
    if os.path.isfile(path := Path(os.path.expanduser(source))):
        refuse_revision(path, revision)
        if path.suffix != ".json":
            raise CheckpointError(f"{path} is not a JSON file. Give a config.json, its folder or a Hub id.")
        config = parse_config(read_json(path))
        return Outline(config, expected_tensors(config), GenerationSettings(), None)

    folder = locate_settings(source, revision)
    config, generation = parse_config(read_raw_config(folder)), read_generation_settings(folder)
    if is_orbax(folder) or any(folder.glob("*.safetensors")):
        try:
            return Outline(config, open_checkpoint(folder).tensors, generation, folder)
        except CheckpointError as error:
            logger.warning("Going by the config alone, because the weights would not load. %s", error)
    return Outline(config, expected_tensors(config), generation, folder)
