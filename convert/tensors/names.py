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


def is_stacked(name: str) -> bool:
    return ".experts." in name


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
    """Whether this is a buffer that the model computes afresh, in float32, or part of M3's vision tower."""
    if config.name_prefix and _VISION.fullmatch(released_name):
        return True
    return _BUFFER.fullmatch(released_name.removeprefix(config.name_prefix)) is not None
