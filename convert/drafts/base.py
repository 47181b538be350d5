"""What the methods' checkpoints have in common: a few dense layers, fed with the target's hidden states."""

import abc
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from convert.config.dialects import parse_rope
from convert.config.json_object import JsonObject, is_whole
from convert.config.model import ModelConfig, Residual
from convert.config.quantization import parse_quantization
from convert.errors import CheckpointError
from convert.tensors.shapes import Shapes, weight_shapes


@dataclass(frozen=True, kw_only=True)
class DraftConfig(abc.ABC):
    architectures: ClassVar[tuple[str, ...]]
    unused: ClassVar[tuple[str, ...]]
    """The tensors that a checkpoint may have and drafting does not need."""

    model: ModelConfig
    aux_layers: tuple[int, ...]
    """It reads the target's residual after this many layers, for each. 0 is the embedding."""
    default_length: int
    max_length: int | None = None
    """Of a draft, if the model has a limit."""

    @classmethod
    @abc.abstractmethod
    def parse(cls, settings: JsonObject, target: ModelConfig) -> Self: ...

    @staticmethod
    @abc.abstractmethod
    def stored_name(released: str) -> str: ...

    @abc.abstractmethod
    def shapes(self) -> tuple[Shapes, Shapes]:
        """The tensors that it must have, and those that it may."""

    def layer_shapes(self) -> Shapes:
        shapes = weight_shapes(self.model, with_head=False)
        return {name: shape for name, shape in shapes.items() if name.startswith("layers.")}


def dense_model(outer: JsonObject, text: JsonObject, target: ModelConfig, width: int, **rest: Any) -> ModelConfig:
    """With no `rest`, the layers are Llama's. Nothing but the hidden size and the vocabulary is the target's."""
    for key, size in {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size}.items():
        if text.integer(key) != size:
            raise CheckpointError(f"{text.describe(key)}, but the target's is {size}. Use a draft made for this model.")
    for key in ("attention_bias", "mlp_bias", "attention_output_gate"):
        text.only(key, False)
    heads, depth = text.integer("num_attention_heads"), text.integer("num_hidden_layers")
    if heads % (kv_heads := text.integer("num_key_value_heads", heads)):
        raise text.invalid("num_key_value_heads", f"must divide num_attention_heads ({heads})")
    head_dim = text.integer("head_dim", target.hidden_size // heads)
    rotary_dim, theta = parse_rope(text, head_dim, default_theta=10000.0)
    quantization = (outer if "quantization_config" in outer else text).section("quantization_config")
    quantization.only("quant_method", "fp8", "mxfp8")
    llama = ModelConfig(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        mixers=tuple("softmax" for _ in range(depth)),
        norm_eps=text.positive("rms_norm_eps", 1e-6),
        tied_embeddings=False,
        max_positions=None,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        rotary_dim=rotary_dim,
        rope_theta=theta,
        qk_norm="none",
        post_norm=False,
        lightning_residual=Residual(),
        softmax_residual=Residual(),
        mlp_residual=Residual(),
        num_experts=0,
        experts_per_token=0,
        expert_width=0,
        router="softmax",
        router_bias=False,
        quantization=parse_quantization(quantization),
        dense_layers=tuple(range(depth)),
        dense_width=width,
    )
    return replace(llama, **rest)


def read_layers(settings: JsonObject, key: str) -> tuple[int, ...]:
    layers = settings.get(key)
    if not isinstance(layers, list) or not layers or not all(is_whole(layer, 0) for layer in layers):
        raise settings.invalid(key, "must be a list of layer numbers")
    return tuple(map(int, layers))
