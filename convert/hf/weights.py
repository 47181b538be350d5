"""A Hugging Face folder, seen under the stored names."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from convert.config.dialects import parse_config
from convert.config.model import ModelConfig
from convert.hf.files import read_raw_config
from convert.hf.shards import ShardTensor, read_weight_map
from convert.tensors.names import full_name, is_set_aside, is_stacked, released_names
from convert.tensors.nvfp4 import GLOBAL_SCALE
from convert.tensors.specs import Index
from convert.tensors.table import check_names, check_tensors, input_scales, stack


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


def check_before_download(folder: Path) -> ModelConfig:
    """Checks all that the config and the index can tell."""
    config = parse_config(read_raw_config(folder))
    if weight_map := read_weight_map(folder):
        check_names(config, weight_map)
    return config
