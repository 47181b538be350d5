"""How stored names correspond to Hugging Face's.

A *stored* name is the Hugging Face name without `model.` (in M3, `language_model.model.`) and without the expert's
index, since a layer's experts are stacked on a leading axis.
"""

import re

from convert.config.model import ModelConfig

_BUFFER = re.compile(r"model\.(layers\.\d+\.self_attn\.)?(slope_rate|(query|key|diagonal)_decay|rotary_emb\.inv_freq)")
# transformers adds `model.` to those that it did not load from a file. A name becomes a folder's on conversion, so it
# may hold no separator.
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|patch_merge_mlp)(\.\w+)+", re.ASCII)
_PROJECTION = re.compile(r".*\.(\w+_proj|output_gate|experts\.w\d)\.weight")
_UNUSED_BY_QUANTIZED = re.compile(
    r"model\.layers\.\d+(?!.*\.experts\.\D)(\.\w+)+\."
    r"((input|input_global|output|prob_output|[qkv])_(scale|zero_point)|weight_shape)",
    re.ASCII,
)


def is_projection(name: str) -> bool:
    """Whether this weight is one of those that may be quantized or adapted: a projection, an MLP's or the experts'."""
    return _PROJECTION.fullmatch(name) is not None


def is_stacked(name: str) -> bool:
    return ".experts." in name and name == without_expert(name)


def without_expert(name: str) -> str:
    return re.sub(r"\.experts\.\d+\.", ".experts.", name)


def module_spellings(name: str) -> list[str]:
    """What a config's list of modules may call the one that has this weight. The first expert stands for them all."""
    module = name.removesuffix(".weight").replace(".experts.", ".experts.0.")
    endings = dict.fromkeys([module, module.replace("block_sparse_moe", "mlp")])
    return [start + end for start in ("model.", "language_model.model.", "model.language_model.") for end in endings]


def full_name(config: ModelConfig, name: str) -> str:
    """A stored name with its prefix back, though still with no expert's index."""
    return config.name_prefix + (name if name == "lm_head.weight" else f"model.{name}")


def released_names(config: ModelConfig, name: str) -> list[str]:
    """The Hugging Face tensors that make up one stored tensor, in order."""
    full = full_name(config, name)
    if is_stacked(name):
        return [full.replace(".experts.", f".experts.{expert}.") for expert in range(config.num_experts)]
    return [full]


def is_set_aside(config: ModelConfig, released_name: str) -> bool:
    """Whether the text model has no use for this tensor.

    It computes buffers afresh, in float32. It does not quantize activations by stored scales, and its FP8 cache makes
    its own.
    """
    if config.name_prefix and _VISION.fullmatch(released_name):
        return True
    name = released_name.removeprefix(config.name_prefix)
    return bool(_BUFFER.fullmatch(name) or (config.quantization and _UNUSED_BY_QUANTIZED.fullmatch(name)))
