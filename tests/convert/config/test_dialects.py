import json
import math
from dataclasses import replace

import pytest

from convert import CheckpointError, ModelConfig
from convert.config.dialects import parse_config
from convert.config.model import Residual
from convert.tensors.names import released_names
from convert.tensors.table import expected_tensors
from tests import tiny
from tests.shared import shared


def parse(name, **changes):
    return parse_config(tiny.MODELS[name] | changes)


def released(name):
    return parse_config(json.loads(shared(f"configs/{name}.json").read_text()))


@pytest.mark.parametrize("name", ["hybrid", "hybrid-hf"])
def test_both_hybrid_spellings(name):
    assert parse(name) == ModelConfig(
        vocab_size=288,
        hidden_size=64,
        mixers=("lightning", "lightning", "lightning", "softmax"),
        norm_eps=1e-5,
        tied_embeddings=False,
        max_positions=10240000,
        num_heads=8,
        num_kv_heads=2,
        head_dim=16,
        rotary_dim=8,
        rope_theta=10000.0,
        qk_norm="none",
        post_norm=True,
        lightning_residual=Residual(2.1, 0.8),
        softmax_residual=Residual(1.6, 1.3),
        mlp_residual=Residual(1.9, 1.1),
        num_experts=4,
        experts_per_token=2,
        expert_width=48,
        router="softmax",
        router_bias=False,
    )


def test_m2():
    config = parse("m2-fp8")
    assert (config.mixers, config.qk_norm, config.post_norm) == (("softmax",) * 2, "projection", False)
    assert (config.router, config.router_bias, config.quantization.schemes[0].block) == ("sigmoid", True, (128, 128))
    assert config.softmax_residual == config.mlp_residual == Residual(1, 1)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("hybrid", {"architectures": ["MiniMaxText01ForCausalLM"]}),
        ("hybrid", {"full_attn_alpha_factor": 1.6, "partial_rotary_factor": 0.5, "hidden_size": 64.0}),
        ("hybrid-hf", {"postnorm": None}),
        ("m2-fp8", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128.0, 128.0]}}),
        ("m2", {"model_type": "minimax"}),
        ("m2", {"model_type": "mixtral"}),
        ("m2", {"architectures": ["MiniMaxForCausalLM"], "model_type": "minimax"}),
        ("m2", dict.fromkeys(["attn_type_list", "use_qk_norm", "use_routing_bias", "scoring_func", "rms_norm_eps"])),
        ("m2", {"use_mtp": True, "num_mtp_modules": 3, "mlp_intermediate_size": 8192, "eos_token_id": 2}),
        (
            "m2",
            {
                "rotary_dim": None,
                "rope_theta": None,
                "rope_parameters": {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.5},
            },
        ),
    ],
)
def test_other_spellings_of_the_same_model(name, changes):
    assert parse(name, **changes) == parse(name)


@pytest.mark.parametrize(
    ("name", "changes", "effect"),
    [
        ("hybrid-hf", {"rotary_dim": None}, {"rotary_dim": 16}),
        ("hybrid-hf", {"head_dim": None}, {"head_dim": 8}),
        ("hybrid", {"postnorm": False}, {"post_norm": False}),
        ("hybrid", {"max_position_embeddings": None}, {"max_positions": None}),
        ("m2", {"use_qk_norm": False}, {"qk_norm": "none"}),
        ("m2", {"use_routing_bias": False}, {"router_bias": False}),
    ],
)
def test_a_setting_changes_only_its_own_field(name, changes, effect):
    assert parse(name, **changes) == replace(parse(name), **effect)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("m2", {"architectures": ["LlamaForCausalLM"]}, "LlamaForCausalLM"),
        ("m2", {"architectures": None}, "no architectures"),
        ("m2", {"architectures": "MiniMaxM2ForCausalLM"}, "list of one name"),
        ("m2", {"quantization_config": {"quant_method": "hqq"}}, "quant_method.*hqq"),
        ("m2", {"quantization_config": {"bits": 4}}, "no quantization_config.quant_method"),
        ("m2", {"quantization_config": {"quant_method": "fp8"}}, "no quantization_config.weight_block_size"),
        ("m2", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128]}}, "two positive"),
        ("m2", {"quantization_config": {"quant_method": "fp8", "fmt": "float8_e4m3fnuz"}}, "e4m3fnuz"),
        ("m2", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.type.*linear"),
        ("m2", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("m2", {"rope_scaling": {"factor": 2}}, "rope_scaling.factor"),
        ("m2", {"sliding_window": 4096}, "sliding_window"),
        ("m2", {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ("m2", {"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ("m2", {"qk_norm_type": "per_head"}, "per_head"),
        ("m2", {"routed_scaling_factor": 2.0}, "routed_scaling_factor"),
        ("m2", {"layernorm_mlp_beta": 2.0}, "layernorm_mlp_beta"),
        ("m2", {"attn_type_list": [0, 1]}, "attn_type_list.*only 1"),
        ("m2", {"partial_rotary_factor": 1.0}, "rotary_dim.*partial_rotary_factor.*disagree"),
        ("m2", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters.rope_theta.*disagree"),
        ("m2", {"rope_theta": None}, "no rope_theta"),
        ("m2", {"rotary_dim": 7}, "rotary_dim.*even"),
        ("m2", {"rotary_dim": 32}, "rotary_dim.*up to 16"),
        ("m2", {"num_key_value_heads": 3}, "must divide"),
        ("m2", {"num_experts_per_tok": 9}, "at most num_local_experts"),
        ("m2", {"hidden_size": "64"}, "hidden_size.*whole number"),
        ("m2", {"hidden_size": True}, "hidden_size.*whole number"),
        ("m2", {"vocab_size": 0}, "vocab_size.*at least 1"),
        ("m2", {"rms_norm_eps": math.nan}, "rms_norm_eps.*finite"),
        ("m2", {"rms_norm_eps": 0}, "rms_norm_eps.*above 0"),
        ("m2", {"use_qk_norm": "false"}, "true or false"),
        ("hybrid", {"use_qk_norm": True}, "use_qk_norm"),
        ("hybrid", {"postnorm": None}, "no postnorm"),
        ("hybrid", {"mlp_alpha_factor": 1}, "layernorm_mlp_alpha.*mlp_alpha_factor.*disagree"),
        ("hybrid", {"num_hidden_layers": 5}, "attn_type_list.*num_hidden_layers"),
        ("hybrid", {"attn_type_list": None}, "neither attn_type_list nor layer_types"),
        ("hybrid", {"layer_types": ["full_attention"] * 4}, "disagree"),
        ("hybrid-hf", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
    ],
)
def test_refusals_name_the_setting(name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        parse(name, **changes)


@pytest.mark.parametrize(
    ("name", "parameters", "tensors"),
    [
        ("MiniMax-M1-80k", 456_089_655_296, 8_243),
        ("MiniMax-Text-01-hf", 456_089_655_296, 8_243),
        ("MiniMax-M2", 228_689_764_864, 96_103),
        ("MiniMax-M2.5", 228_689_764_864, 96_103),
        ("MiniMax-M2.7", 228_689_764_864, 96_103),
    ],
)
def test_released_configs_imply_the_released_sizes(name, parameters, tensors):
    config = released(name)
    specs = expected_tensors(config)
    assert sum(math.prod(spec.shape) for key, spec in specs.items() if not key.endswith("_scale_inv")) == parameters
    assert sum(len(released_names(config, key)) for key in specs) == tensors
