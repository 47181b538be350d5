"""A Hugging Face folder, seen under the stored names."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from convert.config import ModelConfig
from convert.errors import CheckpointError
from convert.generation import GENERATION_FILE
from convert.names import full_name, is_set_aside, is_stacked, released_names
from convert.quantisation import GLOBAL_SCALE
from convert.settings import read_file, read_json
from convert.shards import ShardTensor
from convert.tensors import Index, check_tensors, input_scales, stack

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
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
"""What travels with the config and the weights, where the source has it."""


class HuggingFaceWeights:
    """Safetensors shards whose headers have been checked against the config."""

    def __init__(self, released: Mapping[str, ShardTensor], config: ModelConfig) -> None:
        specs = {name: tensor.spec for name, tensor in released.items()}
        self.tensors = check_tensors(config, specs)
        self.set_aside = {name: spec for name, spec in specs.items() if is_set_aside(config, name)}
        """The tensors that the model does not use, under their Hugging Face names less any expert's index."""
        self._single = {name: released[name] for name in self.set_aside}
        self._stacked: dict[str, list[ShardTensor]] = {}
        for name in self.tensors:
            members = [released[member] for member in released_names(config, name)]
            if is_stacked(name):
                self._stacked[name] = members
            else:
                self._single[name] = members[0]

        # Global scales are stored as [experts, 1]. Where the files have scalars, a copy in that shape records it.
        scalars = [
            name for name in self._stacked if name.endswith(GLOBAL_SCALE) and not self._stacked[name][0].spec.shape
        ]
        for name in (*input_scales(config, self.tensors, specs), *scalars):
            names = released_names(config, name)
            self.set_aside[full_name(config, name)] = stack(names, specs)
            self._stacked[full_name(config, name)] = [released[member] for member in names]

    def read(self, name: str, index: Index) -> np.ndarray:
        spec = self.tensors.get(name) or self.set_aside[name]
        out = np.empty([len(range(size)[axis]) for size, axis in zip(spec.shape, index, strict=True)], spec.dtype)
        if name in self._stacked:
            for place, expert in enumerate(self._stacked[name][index[0]]):
                expert.read_into(out[place, ...], index[1:])
        else:
            self._single[name].read_into(out, index)
        return out


def read_raw_config(folder: Path) -> dict[str, Any]:
    if not os.path.lexists(folder / CONFIG_FILE):
        raise CheckpointError(f"{folder} has no {CONFIG_FILE}. Give the folder of a Hugging Face or converted model.")
    return read_json(folder / CONFIG_FILE)


def read_companions(folder: Path) -> dict[str, bytes]:
    """The tokenizer, the chat template and the other settings."""
    return {name: read_file(folder / name) for name in COMPANION_FILES if os.path.lexists(folder / name)}
