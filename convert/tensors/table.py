"""The table of stored tensors that a config implies, and a checkpoint's tensors checked against it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from convert.config.model import ModelConfig
from convert.config.quantization.scheme import Scheme
from convert.errors import CheckpointError, first_few
from convert.tensors.formats import FORMATS
from convert.tensors.names import (
    is_projection,
    is_set_aside,
    is_stacked,
    module_spellings,
    released_names,
    without_expert,
)
from convert.tensors.shapes import weight_shapes
from convert.tensors.specs import BFLOAT16, FLOATS, Part, TensorSpec

Found = Mapping[str, TensorSpec | None]
"""Hugging Face tensors, with None for each if only their names are known."""

_ROUTER = re.compile(r".*\.block_sparse_moe\.(gate\.weight|e_score_correction_bias)")
_QUANTIZED = re.compile(r".*\.(qweight|weight_packed|weight_scale|weight_scale_inv)")
_OTHER_LAYOUTS = {
    re.compile(r".*experts\.gate_up_proj"): "fused experts (experts.gate_up_proj)",
    re.compile(r".*\.experts\.\d+\.gate_proj\..*"): "experts named gate_proj, up_proj and down_proj, not w1, w3 and w2",
}


def expected_tensors(config: ModelConfig, dtype: DTypeLike = BFLOAT16) -> dict[str, TensorSpec]:
    """The stored tensors of a release with this config, whose unquantized weights are in `dtype`."""
    shapes = weight_shapes(config, with_head=not config.tied_embeddings)
    dtypes = {name: np.dtype(np.float32 if _ROUTER.fullmatch(name) else dtype) for name in shapes}
    return quantized_tensors(config, {name: TensorSpec(shapes[name], dtypes[name]) for name in shapes})


def quantized_tensors(config: ModelConfig, tensors: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Unquantized tensors as they are stored once those that the config names are quantized."""
    modules = {name: module_spellings(name) for name in tensors if is_projection(name)}
    schemes = config.quantization.assign(modules) if config.quantization else {}
    result: dict[str, TensorSpec] = {}
    for name, spec in tensors.items():
        if scheme := schemes.get(name):
            _check_multiples(scheme, name, spec.shape)
            result |= {key: TensorSpec(part.shape, part.dtypes[0]) for key, part in _parts(scheme, name, spec.shape)}
        else:
            result[name] = spec
    return result


def weight_parts(config: ModelConfig, name: str, shape: tuple[int, ...], found: Found) -> dict[str, Part]:
    """The tensors that should hold one weight, by stored name. `found` has those names, with no axis for experts.

    The skip lists in configs are unreliable, so the scheme is the one that agrees best with the tensors.
    """

    def parts(scheme: Scheme | None) -> dict[str, Part]:
        all_parts = _parts(scheme, name, shape) if scheme else [(name, Part(shape, FLOATS))]
        return {key: part for key, part in all_parts if key in found or not part.optional}

    def agreement(scheme: Scheme | None) -> tuple[int, int]:
        single = {key: part.unstacked() if is_stacked(key) else part for key, part in parts(scheme).items()}
        fitting = sum(part.fits(spec) for key, part in single.items() if (spec := found.get(key)))
        return sum(2 if key in found else -1 for key in single), fitting

    schemes = config.quantization.schemes if config.quantization and is_projection(name) else ()
    if scheme := max((None, *schemes), key=agreement):
        _check_multiples(scheme, name, shape)
    return parts(scheme)


def check_names(config: ModelConfig, released: Found) -> dict[str, Part]:
    """Checks that these Hugging Face names are the model's, and returns what each stored tensor must be."""
    for pattern, layout in _OTHER_LAYOUTS.items():
        if any(map(pattern.fullmatch, released)):
            raise CheckpointError(
                f"The checkpoint has {layout}, which is not the released layout. "
                "Save it from transformers again with save_original_format=True."
            )
    found = {_stored_name(config, name): spec for name, spec in released.items()}
    parts: dict[str, Part] = {}
    for name, shape in weight_shapes(config, with_head=not config.tied_embeddings or "lm_head.weight" in found).items():
        parts |= weight_parts(config, name, shape, found)

    expected = dict.fromkeys(member for name in parts for member in released_names(config, name))
    missing = [name for name in expected if name not in released]
    extra = [name for name in released if name not in expected and not is_set_aside(config, name)]
    modules = {name.rpartition(".")[0] for name in expected}
    _refuse_unnamed_formats(config, [name for name in extra if name.rpartition(".")[0] in modules])
    faults = [f"lacks tensors that config.json implies: {first_few(missing)}"] if missing else []
    faults += [f"has unexpected tensors that the model would not use: {first_few(extra)}"] if extra else []
    if faults:
        raise CheckpointError(f"The checkpoint {'; and it '.join(faults)}. Check that the config and weights match.")
    return parts


def check_tensors(config: ModelConfig, released: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Checks the name, shape and dtype of each Hugging Face tensor, and returns the stored tensors that they make."""
    stored = {}
    for name, part in check_names(config, released).items():
        members = released_names(config, name)
        for member in members:
            _check_spec(member, released[member], part.unstacked() if is_stacked(name) else part)
        _check_alike(members, released)
        stored[name] = TensorSpec(part.shape, released[members[0]].dtype)
    return stored


def check_stored_tensors(config: ModelConfig, stored: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Checks stored tensors as the Hugging Face tensors that they were made from."""
    released: dict[str, TensorSpec] = {}
    for name, spec in stored.items():
        count, shape = (spec.shape[0], spec.shape[1:]) if is_stacked(name) and spec.shape else (1, spec.shape)
        members = released_names(replace(config, num_experts=count), name)
        released |= dict.fromkeys(members, TensorSpec(shape, spec.dtype))
    return check_tensors(config, released)


def _stored_name(config: ModelConfig, released: str) -> str:
    return without_expert(released).removeprefix(config.name_prefix).removeprefix("model.")


def _parts(scheme: Scheme, name: str, shape: tuple[int, ...]) -> list[tuple[str, Part]]:
    *experts, rows, columns = shape
    parts = FORMATS[scheme.format].parts(scheme, (rows, columns))
    return [(name.removesuffix("weight") + key, part.stacked(*experts)) for key, part in parts.items()]


def _check_multiples(scheme: Scheme, name: str, shape: tuple[int, ...]) -> None:
    format = FORMATS[scheme.format]
    for side, size, multiple in zip(("rows", "columns"), shape[-2:], format.multiples(scheme), strict=True):
        if size % multiple:
            raise CheckpointError(
                f"config.json gives {name} {size} {side}, but {format.label} needs a multiple of {multiple}."
            )


def _refuse_unnamed_formats(config: ModelConfig, extra: Collection[str]) -> None:
    for name in filter(_QUANTIZED.fullmatch, extra):
        if not is_projection(_stored_name(config, name).rpartition(".")[0] + ".weight"):
            continue
        settings = "no quantization_config"
        if config.quantization:
            keys = "quant_method and moe_quant_algo" if config.quantization.method == "mxfp8" else "settings"
            settings = f"a quantization_config whose {keys} allow no such tensor"
        raise CheckpointError(
            f"The checkpoint has {name}, but config.json has {settings}. Restore the original config.json."
        )


def _check_spec(name: str, spec: TensorSpec, part: Part) -> None:
    if spec.dtype not in part.dtypes:
        dtypes = " or ".join(map(str, part.dtypes))
        if part.format is None:
            raise CheckpointError(
                f"{name} is {spec.dtype}. Use a checkpoint in bfloat16, float16 or float32; projections and experts "
                "may also be quantized, with a weight_scale_inv or a weight_scale."
            )
        if name.endswith(".weight"):
            raise CheckpointError(
                f"{name} comes with the scales of {part.format}, so it must be {dtypes}, but it is {spec.dtype}. "
                "Use the released weights, or remove the scales if they have already been applied."
            )
        raise CheckpointError(
            f"{name} is {spec.dtype}, but config.json names {part.format}, in which it is {dtypes}. "
            "Check that the config and weights match."
        )
    if not part.fits(spec):
        raise CheckpointError(
            f"{name} has shape {list(spec.shape)}, but config.json implies {list(part.shape)}. "
            "Check that the config and weights match."
        )


def _check_alike(members: list[str], released: Mapping[str, TensorSpec]) -> None:
    """Otherwise stacking could not be undone."""
    first = released[members[0]]
    for member in members:
        if (spec := released[member]) != first:
            raise CheckpointError(
                f"{member} is {spec.dtype} but {members[0]} is {first.dtype}. Save a layer's experts in one dtype."
                if spec.dtype != first.dtype
                else f"{member} has shape {list(spec.shape)} but {members[0]} has {list(first.shape)}. "
                "Save a layer's experts in one shape."
            )
