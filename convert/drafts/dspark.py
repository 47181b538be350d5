"""A DSpark checkpoint, as M3.1 has one in its `dspark/` folder."""

from dataclasses import dataclass
from typing import Self

from convert.config.json_object import JsonObject
from convert.config.model import ClampedSwiGLU, ModelConfig
from convert.drafts.base import DraftConfig, dense_model, read_layers
from convert.tensors.shapes import Shapes

_FIXED = {
    "dspark_use_dense_ffn": True,
    "dspark_markov_head_type": "vanilla",
    "dspark_hybrid_context_fusion": False,
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
}


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(DraftConfig):
    architectures = ("DSparkMiniMaxDraftModel",)
    unused = ("confidence_head.proj.weight", "confidence_head.proj.bias")

    block_size: int
    noise_token: int
    markov_rank: int
    window: int

    @classmethod
    def parse(cls, settings: JsonObject, target: ModelConfig) -> Self:
        settings.require("text_config")
        text = settings.section("text_config")
        for key, value in _FIXED.items():
            text.only(key, value)
        text.only("hidden_act", "swigluoai", "silu")
        clamp = ClampedSwiGLU(text.positive("swiglu_alpha"), text.positive("swiglu_limit"))
        width, block_size = text.integer("dspark_ffn_hidden_size"), text.integer("dspark_block_size")
        model = dense_model(settings, text, target, width, qk_norm="head", norm_offset=1.0, clamped_swiglu=clamp)
        if (noise_token := text.integer("dspark_noise_token_id", minimum=0)) >= target.vocab_size:
            raise text.invalid("dspark_noise_token_id", f"must be one of the model's {target.vocab_size} ids")
        if block_size > (window := text.integer("sliding_window")):
            raise text.invalid("sliding_window", f"must be at least dspark_block_size ({block_size})")
        return cls(
            model=model,
            aux_layers=tuple(layer + 1 for layer in read_layers(text, "dspark_target_layer_ids")),
            default_length=block_size,
            max_length=block_size,
            block_size=block_size,
            noise_token=noise_token,
            markov_rank=text.integer("dspark_markov_rank"),
            window=window,
        )

    @staticmethod
    def stored_name(released: str) -> str:
        return released.removeprefix("language_model.model.dspark.").replace(".decoder_layer.", ".")

    def shapes(self) -> tuple[Shapes, Shapes]:
        hidden, markov = self.model.hidden_size, (self.model.vocab_size, self.markov_rank)
        own: Shapes = {
            "fc.weight": (hidden, len(self.aux_layers) * hidden),
            "hidden_norm.weight": (hidden,),
            "final_norm.weight": (hidden,),
            "markov_head.markov_w1.weight": markov,
            "markov_head.markov_w2.weight": markov,
        }
        return self.layer_shapes() | own, {}
