import json
import math
from dataclasses import replace

import pytest

from convert import CheckpointError
from convert.config.dialects import parse_config
from convert.config.model import ClampedSwiGLU, SparseConfig
from convert.tensors.names import released_names
from convert.tensors.table import expected_tensors
from tests import tiny
from tests.shared import shared

M3 = tiny.MODELS["m3"]
NVFP4 = tiny.MODELS["m3-nvfp4"]["quantization_config"]
SAVED_BY_TRANSFORMERS = {
    "sparse_attention_config": None,
    "moe_layer_freq": None,
    "rope_theta": None,
    "hidden_act": "silu",
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.5},
    "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_block_size": 8,
    "index_topk_blocks": 4,
    "index_local_blocks": 1,
}


def parse(**changes):
    return parse_config(M3 | {"text_config": M3["text_config"] | changes})


def sparse(**changes):
    return {"sparse_attention_config": M3["text_config"]["sparse_attention_config"] | changes}


def test_what_m3_changes_from_m2():
    assert replace(parse(), vision=None) == replace(
        parse_config(tiny.MODELS["m2"]),
        mixers=("softmax", "sparse", "sparse"),
        max_positions=1048576,
        num_experts=4,
        expert_width=96,
        name_prefix="language_model.",
        qk_norm="head",
        norm_offset=1.0,
        sparse=SparseConfig(index_dim=16, block_size=8, top_blocks=4, init_blocks=0, local_blocks=1),
        clamped_swiglu=ClampedSwiGLU(alpha=1.702, limit=1.0),
        dense_layers=(0,),
        dense_width=128,
        shared_width=32,
        routed_scale=2.0,
    )


@pytest.mark.parametrize(
    "changes",
    [
        SAVED_BY_TRANSFORMERS,
        SAVED_BY_TRANSFORMERS | {"layer_types": ["full_attention", "minimax_m3_sparse", "minimax_m3_sparse"]},
        SAVED_BY_TRANSFORMERS | sparse() | {"moe_layer_freq": [0, 1, 1]},
        {"num_mtp_modules": 7},
    ],
)
def test_other_spellings_of_the_same_model(changes):
    assert parse(**changes) == parse()


def test_the_switches_of_m3_1_change_only_how_images_are_resized():
    found = parse(**sparse(sparse_enable_vo_rope=False, sparse_kvshare_value_drop_rope_dim=False))
    assert found == replace(parse(), vision=replace(parse().vision, resize_rule="m3.1"))


@pytest.mark.parametrize(
    ("changes", "effect"),
    [
        ({"moe_layer_freq": [1, 0, 1]}, {"dense_layers": (1,)}),
        ({"moe_layer_freq": [1, 1, 1]}, {"dense_layers": (), "dense_width": 0}),
        (sparse(sparse_attention_freq=[0, 1, 0]), {"mixers": ("softmax", "sparse", "softmax")}),
        (sparse(sparse_attention_freq=[0, 0, 0]), {"mixers": ("softmax",) * 3, "sparse": None}),
        (
            sparse(sparse_init_block=1, sparse_local_block=3),
            {"sparse": SparseConfig(index_dim=16, block_size=8, top_blocks=4, init_blocks=1, local_blocks=3)},
        ),
        ({"n_shared_experts": 0}, {"shared_width": 0}),
        ({"tie_word_embeddings": True}, {"tied_embeddings": True}),
    ],
)
def test_a_setting_changes_only_its_own_fields(changes, effect):
    assert parse(**changes) == replace(parse(), **effect)


@pytest.mark.parametrize(("name", "nvfp4"), [("m3-mxfp8", False), ("m3-nvfp4", True)])
def test_weight_formats(name, nvfp4):
    config = parse_config(tiny.MODELS[name])
    assert [scheme.format for scheme in config.quantization.schemes] == ["nvfp4-pack-quantized"] * nvfp4 + ["mxfp8"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (sparse(sparse_enable_kv_share=True), "text_config.sparse_attention_config.sparse_enable_kv_share"),
        (sparse(sparse_kvshare_value_drop_rope_dim=True), "sparse_kvshare_value_drop_rope_dim"),
        ({"sparse_enable_vo_rope": True}, "text_config.sparse_enable_vo_rope"),
        (sparse(use_sparse_attention=False), "use_sparse_attention"),
        (sparse(sparse_disable_index_value=[0, 1, 0]), "sparse_disable_index_value.*every sparse layer"),
        (sparse(sparse_score_type="lse"), "sparse_score_type.*lse"),
        (sparse(sparse_num_index_heads=4), "sparse_num_index_heads.*num_key_value_heads"),
        (SAVED_BY_TRANSFORMERS | {"index_n_heads": 1}, "index_n_heads.*num_key_value_heads"),
        (sparse(sparse_block_size=48), "sparse_block_size.*divides 128"),
        (sparse(sparse_local_block=0), "sparse_local_block.*at least 1"),
        (sparse(sparse_init_block=4), "sparse_topk_blocks.*sparse_init_block"),
        (sparse(sparse_index_dim=4), "sparse_index_dim.*rotary_dim"),
        (sparse(sparse_topk_blocks=None), "neither.*sparse_topk_blocks nor index_topk_blocks"),
        (sparse(sparse_attention_freq=[1]), "sparse_attention_freq.*num_hidden_layers"),
        ({"sparse_attention_config": None}, "neither.*sparse_attention_freq nor layer_types"),
        ({"index_topk_blocks": 5}, "sparse_topk_blocks.*index_topk_blocks.*disagree"),
        ({"layer_types": ["full_attention"] * 3}, "sparse_attention_freq.*layer_types.*disagree"),
        ({"layer_types": ["linear_attention"] * 3}, "linear_attention"),
        ({"mlp_layer_types": ["sparse"] * 3}, "moe_layer_freq.*mlp_layer_types.*disagree"),
        ({"moe_layer_freq": None}, "neither moe_layer_freq nor mlp_layer_types"),
        ({"attention_output_gate": True}, "attention_output_gate"),
        ({"use_gemma_norm": False}, "use_gemma_norm"),
        ({"use_qk_norm": False}, "use_qk_norm"),
        ({"qk_norm_type": "per_layer"}, "qk_norm_type"),
        ({"n_shared_experts": 2}, "n_shared_experts"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"swiglu_limit": None}, "no text_config.swiglu_limit"),
        ({"quantization_config": {"quant_method": "hqq"}}, "text_config.quantization_config.quant_method"),
    ],
)
def test_refusals_name_the_text_setting(changes, message):
    with pytest.raises(CheckpointError, match=message):
        parse(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MiniMaxM3VLForCausalLM"]}, "MiniMaxM3VLForCausalLM.*fused experts"),
        ({"text_config": None}, "no text_config"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings.*disagree"),
        ({"quantization_config": NVFP4 | {"moe_quant_algo": "MXFP4"}}, "moe_quant_algo.*MXFP4"),
        ({"quantization_config": NVFP4 | {"moe_quant_format": "int4"}}, "moe_quant_format"),
        ({"quantization_config": NVFP4 | {"group_size": 32}}, "group_size"),
        ({"quantization_config": NVFP4 | {"weight_block_size": [1, 64]}}, "weight_block_size"),
        ({"quantization_config": NVFP4 | {"quant_method": "fp8"}}, "moe_quant_algo"),
    ],
)
def test_refusals_name_the_outer_setting(changes, message):
    with pytest.raises(CheckpointError, match=message):
        parse_config(M3 | changes)


VISION_TENSORS = 523
INPUT_SCALES = 57 * 128 * 3


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("MiniMax-M3", 22_893),
        ("MiniMax-M3-MXFP8", 45_838 - VISION_TENSORS),
        ("MiniMax-M3.1-Flash", 89_632 - VISION_TENSORS - INPUT_SCALES),
    ],
)
def test_released_configs_imply_the_released_tensors(name, tensors):
    config = parse_config(json.loads(shared(f"configs/{name}.json").read_text()))
    assert sum(len(released_names(config, key)) for key in expected_tensors(config)) == tensors


def test_the_released_config_implies_the_released_parameters():
    def linear(inputs, outputs):
        return (inputs + 1) * outputs

    block = 4 * linear(1280, 1280) + linear(1280, 5120) + linear(5120, 1280) + 4 * 1280
    tower = 1280 * 3 * 2 * 14 * 14 + 2 * 1280 + 32 * block
    projectors = linear(1280, 6144) + linear(4 * 6144, 6144) + 2 * linear(6144, 6144)
    specs = expected_tensors(parse_config(json.loads(shared("configs/MiniMax-M3.json").read_text())))
    assert sum(math.prod(spec.shape) for spec in specs.values()) + tower + projectors == 427_040_140_160
