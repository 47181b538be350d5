"""A Hugging Face folder, seen under the stored names."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from convert.config import ModelConfig
from convert.errors import CheckpointError
from convert.generation import GENERATION_FILE
from convert.settings import read_file, read_json
from convert.shards import read_headers
from convert.tensors import Index, check_tensors, is_set_aside, is_stacked, released_names

CONFIG_FILE = "config.json"
COMPANION_FILES = (
    GENERATION_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
"""What travels with the config and the weights, where the source has it."""


class HuggingFaceWeights:
    """Safetensors shards whose headers have been checked against the config."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        released = read_headers(folder)
        self.tensors = check_tensors(config, {name: tensor.spec for name, tensor in released.items()})
        self.set_aside = {name: tensor.spec for name, tensor in released.items() if is_set_aside(name)}
        """The tensors that the model does not use, under their Hugging Face names."""
        self._parts = {name: [released[name]] for name in self.set_aside}
        for name in self.tensors:
            self._parts[name] = [released[part] for part in released_names(name, config.num_experts)]

    def read(self, name: str, index: Index) -> np.ndarray:
        spec, parts = self.tensors.get(name) or self.set_aside[name], self._parts[name]
        out = np.empty([len(range(size)[axis]) for size, axis in zip(spec.shape, index, strict=True)], spec.dtype)
        if is_stacked(name):
            for expert, part in zip(out, parts[index[0]], strict=True):
                part.read_into(expert, index[1:])
        else:
            parts[0].read_into(out, index)
        return out


def read_raw_config(folder: Path) -> dict[str, Any]:
    if not os.path.lexists(folder / CONFIG_FILE):
        raise CheckpointError(f"{folder} has no {CONFIG_FILE}. Give the folder of a Hugging Face or converted model.")
    return read_json(folder / CONFIG_FILE)


def copy_companions(source: Path, destination: Path) -> None:
    """Copies the tokenizer, the chat template and the generation settings, as files even where they were links."""
    for name in COMPANION_FILES:
        if os.path.lexists(source / name):
            (destination / name).write_bytes(read_file(source / name))
