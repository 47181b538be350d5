"""A Hugging Face folder, seen under the stored names."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from convert.config.model import ModelConfig
from convert.hf.files import read_config
from convert.hf.shards import ShardTensor, read_weight_map
from convert.tensors.names import full_name, is_set_aside, is_stacked, released_names, without_expert
from convert.tensors.specs import Index, TensorSpec
from convert.tensors.table import check_names, check_tensors


class HuggingFaceWeights:
    """Safetensors shards whose headers have been checked against the config."""

    def __init__(self, released: Mapping[str, ShardTensor], config: ModelConfig) -> None:
        specs = {name: tensor.spec for name, tensor in released.items()}
        self.tensors = check_tensors(config, specs)
        self.set_aside: dict[str, TensorSpec] = {}
        """The tensors that the model does not use, under their Hugging Face names less any expert's index."""
        self._members: dict[str, list[ShardTensor]] = {}
        for name, spec in self.tensors.items():
            members, shape = released_names(config, name), spec.shape[is_stacked(name) :]
            self._members[name] = [replace(released[each], spec=TensorSpec(shape, spec.dtype)) for each in members]
            # A tensor that is stored with an axis more than it came with is also set aside, to record its shape.
            if specs[members[0]].shape != shape:
                self._set_aside(full_name(config, name), [released[each] for each in members])

        unused = defaultdict(list)
        for name in sorted(name for name in released if is_set_aside(config, name)):
            unused[without_expert(name)].append(name)
        for name, names in unused.items():
            members = [name.replace(".experts.", f".experts.{expert}.") for expert in range(config.num_experts)]
            # An expert that calibration never chose may have no scale for its inputs.
            if is_stacked(name) and set(members) == set(names) and len({specs[each] for each in names}) == 1:
                self._set_aside(name, [released[each] for each in members])
            else:
                for each in names:
                    self._set_aside(each, [released[each]])

    def _set_aside(self, name: str, members: list[ShardTensor]) -> None:
        first, self._members[name] = members[0].spec, members
        self.set_aside[name] = TensorSpec((len(members), *first.shape), first.dtype) if is_stacked(name) else first

    def read(self, name: str, index: Index) -> np.ndarray:
        spec = self.tensors.get(name) or self.set_aside[name]
        out = np.empty([len(range(size)[axis]) for size, axis in zip(spec.shape, index, strict=True)], spec.dtype)
        if is_stacked(name):
            for place, expert in enumerate(self._members[name][index[0]]):
                expert.read_into(out[place, ...], index[1:])
        else:
            self._members[name][0].read_into(out, index)
        return out


def check_before_download(folder: Path) -> ModelConfig:
    """Checks all that the config and the index can tell."""
    config = read_config(folder)
    if weight_map := read_weight_map(folder):
        check_names(config, dict.fromkeys(weight_map))
    return config
