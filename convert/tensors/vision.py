"""The vision tower's tensors. They are stored among those set aside, so a model with none has the same `state`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from convert.config.model import ModelConfig
from convert.tensors.shapes import Shapes
from convert.tensors.specs import BFLOAT16, FLOATS, Index, TensorSpec
from convert.tensors.weights import Weights

VISION = "vision."
"""What precedes their Hugging Face names in a loaded model."""


def vision_tensors(config: ModelConfig) -> dict[str, TensorSpec]:
    if (vision := config.vision) is None:
        return {}
    hidden, width, text = vision.hidden_size, vision.projector_width, config.hidden_size
    layer: Shapes = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (hidden,), "layer_norm2": (hidden,)}
    layer |= {"mlp.fc1": (vision.mlp_width, hidden), "mlp.fc2": (hidden, vision.mlp_width)}
    tower = "vision_tower.vision_model"
    modules: Shapes = {f"{tower}.pre_layrnorm": (hidden,)}
    modules |= {f"{tower}.encoder.layers.{at}.{name}": layer[name] for at in range(vision.num_layers) for name in layer}
    for name, inputs in {"multi_modal_projector": hidden, "patch_merge_mlp": 4 * text}.items():
        modules |= {f"{name}.linear_1": (width, inputs), f"{name}.linear_2": (text, width)}
    shapes: Shapes = {f"{tower}.embeddings.patch_embedding.weight": (hidden, 3, 2, 14, 14)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {VISION + name: TensorSpec(shape, BFLOAT16) for name, shape in shapes.items()}


def with_checked_vision(config: ModelConfig, set_aside: Mapping[str, TensorSpec]) -> ModelConfig:
    """A tower that is not what the config says costs the model its sight, and not its text."""
    expected = {name.removeprefix(VISION): spec.shape for name, spec in vision_tensors(config).items()}
    parts = {name.partition(".")[0] for name in expected}
    for name in (*expected, *(name for name in set_aside if name.partition(".")[0] in parts)):
        if (spec := set_aside.get(name)) is None:
            cause = f"The checkpoint lacks {name}."
        elif name not in expected:
            cause = f"The checkpoint has {name}, which the tower would not use."
        elif spec.shape != expected[name] or spec.dtype not in FLOATS:
            cause = f"{name} is {spec.dtype} {list(spec.shape)}, but config.json implies {list(expected[name])} floats."
        else:
            continue
        return replace(config, vision=None, no_vision=cause)
    return config


class WithVision:
    def __init__(self, source: Weights, config: ModelConfig) -> None:
        self._source, self.set_aside = source, source.set_aside
        self.tensors = source.tensors | {
            name: self.set_aside[name.removeprefix(VISION)] for name in vision_tensors(config)
        }

    def read(self, name: str, index: Index) -> np.ndarray:
        return self._source.read(name.removeprefix(VISION), index)
