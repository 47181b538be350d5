"""Every spelling of `config.json`, read into one `ModelConfig`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from convert.config.json_object import JsonObject, agreed, read_schedule
from convert.config.m3 import m3_mixers, with_m3_settings
from convert.config.model import Mixer, ModelConfig, Residual
from convert.config.quantization import parse_quantization
from convert.config.vision import parse_vision
from convert.errors import CheckpointError

Family = Literal["hybrid", "m2", "m3"]

_FAMILIES: dict[str, Family] = {
    "MiniMaxText01ForCausalLM": "hybrid",
    "MiniMaxM1ForCausalLM": "hybrid",
    "MiniMaxForCausalLM": "hybrid",
    "MiniMaxM2ForCausalLM": "m2",
    "MiniMaxM3SparseForConditionalGeneration": "m3",
}

_MIXERS: dict[str, dict[Any, Mixer]] = {
    "attn_type_list": {0: "lightning", 1: "softmax"},
    "layer_types": {"linear_attention": "lightning", "full_attention": "softmax"},
}

# MiniMax's spelling, then transformers'. The blank is "alpha" or "beta".
_LIGHTNING_RESIDUAL = ("layernorm_linear_attention_{}", "linear_attn_{}_factor")
_SOFTMAX_RESIDUAL = ("layernorm_full_attention_{}", "full_attn_{}_factor")
_MLP_RESIDUAL = ("layernorm_mlp_{}", "mlp_{}_factor")

# Settings that would change the maths, each with the values at which it does not.
_Fixed = dict[str, tuple[Any, ...]]
_FIXED: _Fixed = {
    "sliding_window": (),
    "norm_topk_prob": (True,),
    "first_k_dense_replace": (0,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_output_gate": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "is_causal": (True,),
}
_BEFORE_M3: _Fixed = {
    "hidden_act": ("silu", "swish"),
    "shared_intermediate_size": (0,),
    "n_shared_experts": (0,),
    "routed_scaling_factor": (1,),
    "swiglu_limit": (),
    "use_gemma_norm": (False,),
    "sparse_attention_config": (),
    "qk_norm_type": ("per_layer",),
}
_SINCE_M2: _Fixed = {"postnorm": (False,), "scoring_func": ("sigmoid",)} | {
    key.format(factor): (1,)
    for key in _LIGHTNING_RESIDUAL + _SOFTMAX_RESIDUAL + _MLP_RESIDUAL
    for factor in ("alpha", "beta")
}
_HYBRID: _Fixed = {"use_qk_norm": (False,), "use_routing_bias": (False,), "scoring_func": ("softmax",)}
_M3: _Fixed = {
    # transformers saves "silu" here, and still computes the clamped SwiGLU.
    "hidden_act": ("swigluoai", "silu"),
    "swiglu_beta": (1,),
    "n_shared_experts": (0, 1),
    "use_gemma_norm": (True,),
    "use_qk_norm": (True,),
    "qk_norm_type": ("per_head",),
    "attn_type_list": (),
}
_FIXED_BY_FAMILY: dict[Family, _Fixed] = {
    "hybrid": _BEFORE_M3 | _HYBRID,
    "m2": _BEFORE_M3 | _SINCE_M2,
    "m3": _SINCE_M2 | _M3,
}


def parse_config(raw: Mapping[str, Any], quantization_files: Mapping[str, Mapping[str, Any]] = {}) -> ModelConfig:
    """Reads the contents of a `config.json`, refusing by name whatever the model would not compute faithfully."""
    outer = JsonObject(raw, "config.json")
    family = _family(outer)
    if family == "m3":
        outer.require("text_config")
    settings = outer.section("text_config") if family == "m3" else outer
    quantization = parse_quantization(_quantization_config(outer, settings), quantization_files)
    for key, supported in (_FIXED | _FIXED_BY_FAMILY[family]).items():
        settings.only(key, *supported)
    since_m2 = family != "hybrid"

    hidden_size = settings.integer("hidden_size")
    num_heads = settings.integer("num_attention_heads")
    num_kv_heads = settings.integer("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise settings.invalid("num_key_value_heads", f"must divide num_attention_heads ({num_heads})")
    head_dim = settings.integer("head_dim", 128 if since_m2 else hidden_size // num_heads)
    rotary_dim, rope_theta = parse_rope(settings, head_dim)

    num_experts = settings.integer("num_local_experts")
    experts_per_token = settings.integer("num_experts_per_tok")
    if experts_per_token > num_experts:
        raise settings.invalid("num_experts_per_tok", f"must be at most num_local_experts ({num_experts})")

    config = ModelConfig(
        vocab_size=settings.integer("vocab_size"),
        hidden_size=hidden_size,
        mixers=m3_mixers(settings) if family == "m3" else _mixers(settings, family),
        norm_eps=settings.positive("rms_norm_eps", 1e-6 if since_m2 else 1e-5),
        tied_embeddings=_tied_embeddings(outer, settings),
        max_positions=settings.integer("max_position_embeddings") if "max_position_embeddings" in settings else None,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        rotary_dim=rotary_dim,
        rope_theta=rope_theta,
        qk_norm="projection" if settings.flag("use_qk_norm", since_m2) else "none",
        post_norm=not since_m2 and _post_norm(settings),
        lightning_residual=_residual(settings, _LIGHTNING_RESIDUAL),
        softmax_residual=_residual(settings, _SOFTMAX_RESIDUAL),
        mlp_residual=_residual(settings, _MLP_RESIDUAL),
        num_experts=num_experts,
        experts_per_token=experts_per_token,
        expert_width=settings.integer("intermediate_size"),
        router="sigmoid" if since_m2 else "softmax",
        router_bias=settings.flag("use_routing_bias", since_m2),
        quantization=quantization,
    )
    if family != "m3":
        return config
    config = with_m3_settings(config, settings)
    try:
        return replace(config, vision=parse_vision(outer, config))
    except CheckpointError as error:
        return replace(config, no_vision=str(error))


def parse_rope(settings: JsonObject, head_dim: int, default_theta: float | None = None) -> tuple[int, float]:
    """The number of rotated channels and the base of their frequencies."""
    nested = [settings.section("rope_parameters"), settings.section("rope_scaling")]
    for section in nested:
        section.only("rope_type", "default")
        section.only("type", "default")
        for key in section:
            if key not in ("rope_type", "type", "rope_theta", "partial_rotary_factor"):
                section.only(key)

    widths: dict[str, int] = {}
    thetas: dict[str, float] = {}
    for section in (settings, *nested):
        if "rotary_dim" in section:
            widths[section.describe("rotary_dim")] = section.integer("rotary_dim")
        if "partial_rotary_factor" in section:
            width = head_dim * section.positive("partial_rotary_factor")
            widths[section.describe("partial_rotary_factor")] = math.floor(width + 1e-6)
        if "rope_theta" in section:
            thetas[section.describe("rope_theta")] = section.positive("rope_theta")

    rotary_dim = agreed(widths) if widths else head_dim
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        cause = next(iter(widths), settings.describe("head_dim"))
        raise CheckpointError(f"{cause}, but RoPE needs an even number of channels, up to {head_dim}. Correct it.")
    return rotary_dim, agreed(thetas) if thetas else settings.positive("rope_theta", default_theta)


def _family(settings: JsonObject) -> Family:
    """`model_type` cannot decide this: there are copies of M2 that say "minimax" and "mixtral"."""
    names = settings.get("architectures")
    if not isinstance(names, list) or len(names) != 1 or not isinstance(names[0], str):
        raise settings.invalid("architectures", "must be a list of one name")
    if names[0] == "MiniMaxM3VLForCausalLM":
        raise CheckpointError(
            "config.json names the architecture MiniMaxM3VLForCausalLM, which transformers saves under its own tensor "
            "names with fused experts. Use the released layout, saved from MiniMaxM3SparseForConditionalGeneration."
        )
    if names[0] not in _FAMILIES:
        raise CheckpointError(
            f"config.json names the architecture {names[0]}, which is not supported. "
            f"Use a MiniMax Text-01, M1, M2 or M3 checkpoint ({', '.join(_FAMILIES)})."
        )
    if names[0] == "MiniMaxForCausalLM" and settings.get("scoring_func", "softmax") == "sigmoid":
        return "m2"
    return _FAMILIES[names[0]]


def _quantization_config(outer: JsonObject, text: JsonObject) -> JsonObject:
    key = "quantization_config"
    if key in outer and key in text:
        agreed({settings.describe(key): settings.get(key) for settings in (outer, text)})
    return (outer if key in outer else text).section(key)


def _tied_embeddings(outer: JsonObject, text: JsonObject) -> bool:
    key = "tie_word_embeddings"
    spellings = {settings.describe(key): settings.flag(key) for settings in (outer, text) if key in settings}
    return agreed(spellings) if spellings else False


def _post_norm(settings: JsonObject) -> bool:
    """transformers has only the post-norm block. MiniMax's own code has both, so its configs must choose."""
    return settings.flag("postnorm", True if settings.get("architectures") == ["MiniMaxForCausalLM"] else None)


def _mixers(settings: JsonObject, family: Family) -> tuple[Mixer, ...]:
    num_layers = settings.integer("num_hidden_layers")
    spellings: dict[str, tuple[Mixer, ...]] = {}
    for key, meanings in _MIXERS.items():
        allowed = {entry: mixer for entry, mixer in meanings.items() if family == "hybrid" or mixer == "softmax"}
        spellings |= read_schedule(settings, key, allowed, num_layers)
    if spellings:
        return agreed(spellings)
    if family == "m2":
        return tuple("softmax" for _ in range(num_layers))
    raise CheckpointError("config.json has neither attn_type_list nor layer_types. Restore the original file.")


def _residual(settings: JsonObject, spellings: tuple[str, str]) -> Residual:
    def factor(name: str) -> float:
        keys = [spelling.format(name) for spelling in spellings]
        values = {settings.describe(key): settings.number(key) for key in keys if key in settings}
        return agreed(values) if values else 1.0

    return Residual(factor("alpha"), factor("beta"))
