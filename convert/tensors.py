"""The table of tensors: which ones a config implies, under which names, in which shapes.

A *stored* name is the Hugging Face name without `model.` and without the expert's index, since a layer's experts are
stacked on a leading axis. Matrices stay [out, in].
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from convert.config import ModelConfig
from convert.errors import CheckpointError, first_few

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOATS = (np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32))
SCALE = "_scale_inv"
"""Added to an FP8 weight's name, this names its scales. They multiply the weight, despite the name."""

_QUANTISABLE = re.compile(r".*\.(self_attn\.(\w+_proj|output_gate)|experts\.w\d)\.weight")
_ROUTER = re.compile(r".*\.block_sparse_moe\.(gate\.weight|e_score_correction_bias)")
_SET_ASIDE = re.compile(
    r"model\.(layers\.\d+\.self_attn\.)?(slope_rate|(query|key|diagonal)_decay|rotary_emb\.inv_freq)"
)

Index = tuple[slice, ...]
"""A box within a tensor: one slice for each axis."""


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def expected_tensors(config: ModelConfig, dtype: DTypeLike = ml_dtypes.bfloat16) -> dict[str, TensorSpec]:
    """The stored tensors of a release with this config, whose unquantised weights are in `dtype`."""
    tensors = {}
    for name, shape in _shapes(config, with_head=not config.tied_embeddings).items():
        if config.weight_block and _QUANTISABLE.fullmatch(name):
            tensors[name] = TensorSpec(shape, FP8)
            tensors[name + SCALE] = TensorSpec(_scale_shape(shape, config.weight_block), np.dtype(np.float32))
        else:
            tensors[name] = TensorSpec(shape, np.dtype(np.float32 if _ROUTER.fullmatch(name) else dtype))
    return tensors


def is_stacked(name: str) -> bool:
    return ".experts." in name


def released_names(name: str, num_experts: int) -> list[str]:
    """The Hugging Face tensors that make up one stored tensor, in order."""
    if is_stacked(name):
        return [f"model.{name}".replace(".experts.", f".experts.{expert}.") for expert in range(num_experts)]
    return [name if name == "lm_head.weight" else f"model.{name}"]


def is_set_aside(released_name: str) -> bool:
    """Whether this is a buffer that transformers saves and the model computes afresh, in float32."""
    return _SET_ASIDE.fullmatch(released_name) is not None


def check_names(config: ModelConfig, names: Collection[str]) -> dict[str, tuple[int, ...]]:
    """Checks that these Hugging Face names are the model's, and returns the shape that each stored tensor must have."""
    shapes = _shapes(config, with_head=not config.tied_embeddings or "lm_head.weight" in names)
    # The skip lists in configs are unreliable, so a weight counts as quantised if it comes with scales.
    for name in filter(_QUANTISABLE.fullmatch, list(shapes)):
        if any(part in names for part in released_names(name + SCALE, config.num_experts)):
            if config.weight_block is None:
                raise CheckpointError(
                    f"The checkpoint has FP8 scales for {name}, but config.json has no quantization_config to give "
                    "their weight_block_size. Restore the original config.json."
                )
            shapes[name + SCALE] = _scale_shape(shapes[name], config.weight_block)

    expected = dict.fromkeys(part for name in shapes for part in released_names(name, config.num_experts))
    missing = [name for name in expected if name not in names]
    extra = [name for name in names if name not in expected and not is_set_aside(name)]
    if any(name.endswith("experts.gate_up_proj") for name in extra):
        raise CheckpointError(
            "The checkpoint has fused experts (experts.gate_up_proj), which is not the released layout. "
            "Save it from transformers again with save_original_format=True."
        )
    faults = [f"lacks tensors that config.json implies: {first_few(missing)}"] if missing else []
    faults += [f"has unexpected tensors that the model would not use: {first_few(extra)}"] if extra else []
    if faults:
        raise CheckpointError(f"The checkpoint {'; and it '.join(faults)}. Check that the config and weights match.")
    return shapes


def check_tensors(config: ModelConfig, released: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Checks the name, shape and dtype of each Hugging Face tensor, and returns the stored tensors that they make."""
    shapes = check_names(config, released)
    stored = {}
    for name, shape in shapes.items():
        parts = released_names(name, config.num_experts)
        part_shape = shape[1:] if is_stacked(name) else shape
        dtype = released[parts[0]].dtype
        for part in parts:
            _check_dtype(part, released[part].dtype, has_scales=name + SCALE in shapes)
            if released[part].shape != part_shape:
                raise CheckpointError(
                    f"{part} has shape {list(released[part].shape)}, but config.json implies {list(part_shape)}. "
                    "Check that the config and weights match."
                )
            if released[part].dtype != dtype:
                raise CheckpointError(
                    f"{part} is {released[part].dtype} but {parts[0]} is {dtype}. Save a layer's experts in one dtype."
                )
        stored[name] = TensorSpec(shape, dtype)
    return stored


def check_stored_tensors(config: ModelConfig, stored: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Checks stored tensors as the Hugging Face tensors that they were made from."""
    released: dict[str, TensorSpec] = {}
    for name, spec in stored.items():
        if is_stacked(name) and spec.shape:
            released |= dict.fromkeys(released_names(name, spec.shape[0]), TensorSpec(spec.shape[1:], spec.dtype))
        else:
            released |= dict.fromkeys(released_names(name, 1), spec)
    return check_tensors(config, released)


def _check_dtype(name: str, dtype: np.dtype, *, has_scales: bool) -> None:
    if has_scales and dtype != FP8:
        raise CheckpointError(
            f"{name} comes with {name}{SCALE}, so it must be {FP8}, but it is {dtype}. "
            "Use the released weights, or remove the scales if they have already been applied."
        )
    if not has_scales and dtype not in FLOATS:
        raise CheckpointError(
            f"{name} is {dtype}. Use a checkpoint in bfloat16, float16 or float32; "
            f"attention projections and experts may also be {FP8} with a weight{SCALE}."
        )


def _scale_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return (*shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1]))


def _shapes(config: ModelConfig, *, with_head: bool) -> dict[str, tuple[int, ...]]:
    hidden, experts, width = config.hidden_size, config.num_experts, config.expert_width
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    lightning: dict[str, tuple[int, ...]] = {
        "self_attn.qkv_proj.weight": (3 * queries, hidden),
        "self_attn.output_gate.weight": (queries, hidden),
        "self_attn.norm.weight": (queries,),
        "self_attn.out_proj.weight": (hidden, queries),
    }
    softmax: dict[str, tuple[int, ...]] = {
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
    }
    if config.qk_norm == "projection":
        softmax |= {"self_attn.q_norm.weight": (queries,), "self_attn.k_norm.weight": (keys,)}
    rest: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "block_sparse_moe.gate.weight": (experts, hidden),
        "block_sparse_moe.experts.w1.weight": (experts, width, hidden),
        "block_sparse_moe.experts.w2.weight": (experts, hidden, width),
        "block_sparse_moe.experts.w3.weight": (experts, width, hidden),
    }
    if config.router_bias:
        rest["block_sparse_moe.e_score_correction_bias"] = (experts,)

    shapes: dict[str, tuple[int, ...]] = {"embed_tokens.weight": (config.vocab_size, hidden)}
    for layer, mixer in enumerate(config.mixers):
        for name, shape in ((lightning if mixer == "lightning" else softmax) | rest).items():
            shapes[f"layers.{layer}.{name}"] = shape
    shapes["norm.weight"] = (hidden,)
    if with_head:
        shapes["lm_head.weight"] = (config.vocab_size, hidden)
    return shapes
