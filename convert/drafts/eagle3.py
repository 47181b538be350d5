"""An EAGLE-3 checkpoint, as SpecForge and TorchSpec save it, or the `speculators` library."""

from dataclasses import dataclass
from typing import Any, Self

from convert.config.json_object import JsonObject, agreed
from convert.config.model import ModelConfig
from convert.drafts.base import DraftConfig, dense_model, read_layers
from convert.tensors.shapes import Shapes

_LAYERS = "eagle_aux_hidden_state_layer_ids"
_VARIANTS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(DraftConfig):
    architectures = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3DraftModel", "Eagle3Speculator")
    unused = ("t2d",)

    draft_vocab_size: int
    fc_norm: bool
    norm_before_fc: bool
    norm_before_residual: bool
    norm_output: bool

    @classmethod
    def parse(cls, settings: JsonObject, target: ModelConfig) -> Self:
        nested = settings.section("transformer_layer_config")
        text, places = nested or settings, (settings, settings.section("eagle_config"))
        fixed = {"model_type": "llama", "hidden_act": "silu", "num_hidden_layers": 1}
        for key, value in fixed.items():
            text.only(key, value)
        text.only("sliding_window")
        settings.only("target_hidden_size", target.hidden_size)
        for place in places:
            place.only("use_aux_hidden_state", True)

        def either(key: str, read: Any, default: Any) -> Any:
            spellings = {place.describe(key): read(place, key) for place in places if key in place}
            return agreed(spellings) if spellings else default

        layers = either(_LAYERS, read_layers, None)
        if layers is None:
            layers = 2, target.num_layers // 2, target.num_layers - 3
        elif layers[0] == 1 and not nested:
            # Such a config counts the layers whose outputs it means, from 0. SGLang tells the two kinds apart so too.
            layers = tuple(layer + 1 for layer in layers)
        return cls(
            model=dense_model(settings, text, target, text.integer("intermediate_size")),
            aux_layers=layers,
            default_length=3,
            draft_vocab_size=settings.integer("draft_vocab_size", target.vocab_size),
            **{key: either(key, JsonObject.flag, False) for key in _VARIANTS},
        )

    @staticmethod
    def stored_name(released: str) -> str:
        return released.removeprefix("model.").replace("midlayer.", "layers.0.")

    def shapes(self) -> tuple[Shapes, Shapes]:
        hidden, vocab, count = self.model.hidden_size, self.model.vocab_size, len(self.aux_layers)
        shapes = self.layer_shapes()
        for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
            shapes[name] = (shapes[name][0], 2 * hidden)
        norms = ["layers.0.hidden_norm", "norm", *(f"fc_norm.{index}" for index in range(count * self.fc_norm))]
        shapes |= {f"{name}.weight": (hidden,) for name in norms}
        shapes |= {"fc.weight": (hidden, count * hidden), "lm_head.weight": (self.draft_vocab_size, hidden)}
        if self.norm_before_fc:
            shapes["input_norm.weight"] = (count * hidden,)
        optional: Shapes = {"embed_tokens.weight": (vocab, hidden)}
        (optional if self.draft_vocab_size == vocab else shapes)["d2t"] = (self.draft_vocab_size,)
        return shapes, optional
