"""A draft's tensors, checked against its config and seen under their stored names."""

from collections.abc import Mapping

import numpy as np

from convert.drafts.base import DraftConfig
from convert.errors import CheckpointError, first_few
from convert.hf.shards import ShardTensor
from convert.tensors.specs import BFLOAT16, Index, Part, TensorSpec
from convert.tensors.table import quantized_tensors, weight_parts

_INTEGERS = tuple(map(np.dtype, ("int64", "int32")))
ID_OFFSETS = "d2t"
"""What turns each id of a draft's vocabulary into the target's."""


def expected_draft_tensors(config: DraftConfig) -> dict[str, TensorSpec]:
    shapes = config.shapes()[0]
    plain = {name: TensorSpec(shapes[name], _INTEGERS[0] if name == ID_OFFSETS else BFLOAT16) for name in shapes}
    return quantized_tensors(config.model, plain)


def check_draft_tensors(config: DraftConfig, released: Mapping[str, ShardTensor]) -> dict[str, ShardTensor]:
    found = {config.stored_name(name): tensor for name, tensor in released.items()}
    (required, optional), specs = config.shapes(), {name: tensor.spec for name, tensor in found.items()}
    parts, remedy = dict[str, Part](), "Check that its config and weights match."
    for name, shape in (required | {name: optional[name] for name in optional if name in found}).items():
        parts |= (
            {name: Part(shape, _INTEGERS)} if name == ID_OFFSETS else weight_parts(config.model, name, shape, specs)
        )
    if missing := [name for name in parts if name not in found]:
        raise CheckpointError(f"The draft lacks tensors that its config.json implies: {first_few(missing)}. {remedy}")
    if extra := [name for name in found if name not in parts and name not in config.unused]:
        raise CheckpointError(f"The draft has tensors that it would not use: {first_few(extra)}. {remedy}")
    for name, part in parts.items():
        if (spec := found[name].spec).shape != part.shape or spec.dtype not in part.dtypes:
            raise CheckpointError(
                f"The draft's {name} is {spec.dtype} {list(spec.shape)}, but its config.json implies "
                f"{' or '.join(map(str, part.dtypes))} {list(part.shape)}. {remedy}"
            )
    return {name: found[name] for name in parts}


def repeat_kv_heads(tensors: Mapping[str, TensorSpec], times: int) -> dict[str, TensorSpec]:
    def repeated(name: str, spec: TensorSpec) -> TensorSpec:
        is_kv = ".k_proj." in name or ".v_proj." in name
        return TensorSpec((times * spec.shape[0], *spec.shape[1:]), spec.dtype) if is_kv else spec

    return {name: repeated(name, spec) for name, spec in tensors.items()}


class DraftWeights:
    """`tensors` may have each KV head several times over, so that every device can have its own."""

    def __init__(self, config: DraftConfig, stored: Mapping[str, ShardTensor], tensors: dict[str, TensorSpec]) -> None:
        self._config, self._stored, self.tensors = config.model, stored, tensors
        self.set_aside: dict[str, TensorSpec] = {}

    def read(self, name: str, index: Index) -> np.ndarray:
        stored, shape = self._stored[name], self.tensors[name].shape
        if name == ID_OFFSETS:
            offsets = stored.read()
            ids = offsets + np.arange(len(offsets))
            if not 0 <= ids.min() <= ids.max() < self._config.vocab_size:
                raise CheckpointError(f"The draft's {name} leads outside the model's {self._config.vocab_size} ids.")
            return offsets.astype(np.int32)[index]
        if shape != stored.spec.shape:
            by_head = stored.read().reshape(self._config.num_kv_heads, -1)
            return by_head.repeat(shape[0] // stored.spec.shape[0], axis=0).reshape(shape)[index]
        stored.read_into(out := np.empty([axis.stop - axis.start for axis in index], stored.spec.dtype), index)
        return out
