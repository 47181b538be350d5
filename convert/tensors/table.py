"""The table of stored tensors that a config implies, and a checkpoint's tensors checked against it.

Matrices stay [out, in].
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from types import ModuleType

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from convert.config.model import ModelConfig
from convert.errors import CheckpointError, first_few
from convert.tensors import fp8, nvfp4
from convert.tensors.fp8 import SCALE
from convert.tensors.names import is_set_aside, is_stacked, released_names
from convert.tensors.nvfp4 import GLOBAL_SCALE, PACKED
from convert.tensors.shapes import weight_shapes
from convert.tensors.specs import FLOATS, FP8, Part, TensorSpec

_PROJECTION = re.compile(r".*\.(\w+_proj|output_gate|experts\.w\d)\.weight")
_ROUTER = re.compile(r".*\.block_sparse_moe\.(gate\.weight|e_score_correction_bias)")


def is_projection(name: str) -> bool:
    """Whether this weight is one of those that may be quantized or adapted: a projection, an MLP's or the experts'."""
    return _PROJECTION.fullmatch(name) is not None


FORMATS = {nvfp4: is_stacked, fp8: is_projection}
"""Each number format's module, which has `MARKER`, `parts` and `dequantize`, and the weights that may be in it."""


def number_format(name: str, exists: Callable[[str], bool]) -> ModuleType | None:
    """The skip lists in configs are unreliable, so a weight counts as quantized if the tensors beside it say so."""
    return next((each for each, may_hold in FORMATS.items() if may_hold(name) and exists(name + each.MARKER)), None)


def expected_tensors(config: ModelConfig, dtype: DTypeLike = ml_dtypes.bfloat16) -> dict[str, TensorSpec]:
    """The stored tensors of a release with this config, whose unquantized weights are in `dtype`."""
    tensors: dict[str, TensorSpec] = {}
    for name, shape in weight_shapes(config, with_head=not config.tied_embeddings).items():
        if config.weight_block and is_projection(name):
            parts = (nvfp4 if config.nvfp4_experts and is_stacked(name) else fp8).parts(config, name, shape)
            tensors |= {key: TensorSpec(part.shape, part.dtypes[0]) for key, part in parts.items()}
        else:
            tensors[name] = TensorSpec(shape, np.dtype(np.float32 if _ROUTER.fullmatch(name) else dtype))
    return tensors


def quantized_tensors(config: ModelConfig, tensors: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Unquantized tensors as they are stored once projections and experts are in the config's FP8 blocks."""
    result: dict[str, TensorSpec] = {}
    for name, spec in tensors.items():
        parts = fp8.parts(config, name, spec.shape) if is_projection(name) else {}
        result |= {key: TensorSpec(part.shape, part.dtypes[0]) for key, part in parts.items()} or {name: spec}
    return result


def check_names(config: ModelConfig, names: Collection[str]) -> dict[str, Part]:
    """Checks that these Hugging Face names are the model's, and returns what each stored tensor must be."""
    if any(name.endswith("experts.gate_up_proj") for name in names):
        raise CheckpointError(
            "The checkpoint has fused experts (experts.gate_up_proj), which is not the released layout. "
            "Save it from transformers again with save_original_format=True."
        )
    parts: dict[str, Part] = {}
    with_head = not config.tied_embeddings or _has(config, names, "lm_head.weight")
    for name, shape in weight_shapes(config, with_head=with_head).items():
        format = number_format(name, lambda companion: _has(config, names, companion))
        parts |= format.parts(config, name, shape) if format else {name: Part(shape, FLOATS)}

    stored = [*parts, *input_scales(config, parts, names)]
    expected = dict.fromkeys(released for name in stored for released in released_names(config, name))
    missing = [name for name in expected if name not in names]
    extra = [name for name in names if name not in expected and not is_set_aside(config, name)]
    faults = [f"lacks tensors that config.json implies: {first_few(missing)}"] if missing else []
    faults += [f"has unexpected tensors that the model would not use: {first_few(extra)}"] if extra else []
    if faults:
        raise CheckpointError(f"The checkpoint {'; and it '.join(faults)}. Check that the config and weights match.")
    return parts


def input_scales(config: ModelConfig, stored: Collection[str], names: Collection[str]) -> list[str]:
    """The stored names of the checkpoint's NVFP4 activation scales. Activations are not quantized, so none is used."""
    matrices = [name.removesuffix(f".weight{PACKED}") for name in stored if name.endswith(PACKED)]
    return [scale for matrix in matrices if _has(config, names, scale := f"{matrix}.input{GLOBAL_SCALE}")]


def check_tensors(config: ModelConfig, released: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Checks the name, shape and dtype of each Hugging Face tensor, and returns the stored tensors that they make."""
    stored = {}
    for name, part in check_names(config, released).items():
        members = released_names(config, name)
        shape = part.shape[1:] if is_stacked(name) else part.shape
        for member in members:
            spec = released[member]
            _check_dtype(member, spec.dtype, part)
            if spec.shape != shape and not (name.endswith(GLOBAL_SCALE) and spec.shape == ()):
                raise CheckpointError(
                    f"{member} has shape {list(spec.shape)}, but config.json implies {list(shape)}. "
                    "Check that the config and weights match."
                )
        stored[name] = TensorSpec(part.shape, stack(members, released).dtype)
    return stored


def stack(members: list[str], released: Mapping[str, TensorSpec]) -> TensorSpec:
    """The tensor that these make on a new leading axis. They must be alike, or stacking could not be undone."""
    first = released[members[0]]
    for member in members:
        if (spec := released[member]) != first:
            raise CheckpointError(
                f"{member} is {spec.dtype} but {members[0]} is {first.dtype}. Save a layer's experts in one dtype."
                if spec.dtype != first.dtype
                else f"{member} has shape {list(spec.shape)} but {members[0]} has {list(first.shape)}. "
                "Save a layer's experts in one shape."
            )
    return TensorSpec((len(members), *first.shape), first.dtype)


def check_stored_tensors(config: ModelConfig, stored: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Checks stored tensors as the Hugging Face tensors that they were made from."""
    released: dict[str, TensorSpec] = {}
    for name, spec in stored.items():
        count, shape = (spec.shape[0], spec.shape[1:]) if is_stacked(name) and spec.shape else (1, spec.shape)
        members = released_names(replace(config, num_experts=count), name)
        released |= dict.fromkeys(members, TensorSpec(shape, spec.dtype))
    return check_tensors(config, released)


def _has(config: ModelConfig, names: Collection[str], stored_name: str) -> bool:
    return any(name in names for name in released_names(config, stored_name))


def _check_dtype(name: str, dtype: np.dtype, part: Part) -> None:
    if dtype in part.dtypes:
        return
    if part.format is None:
        raise CheckpointError(
            f"{name} is {dtype}. Use a checkpoint in bfloat16, float16 or float32; "
            f"projections and experts may also be {FP8} with a weight{SCALE}."
        )
    if name.endswith(".weight"):
        raise CheckpointError(
            f"{name} comes with {name}{SCALE}, so it must be {FP8}, but it is {dtype}. "
            "Use the released weights, or remove the scales if they have already been applied."
        )
    raise CheckpointError(
        f"{name} is {dtype}, but config.json names {part.format}, in which it is "
        f"{' or '.join(map(str, part.dtypes))}. Check that the config and weights match."
    )
