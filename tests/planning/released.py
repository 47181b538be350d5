"""Configs with the sizes of the released models."""

import json
import tempfile

from convert.config.dialects import parse_config
from convert.tensors.table import expected_tensors
from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.config.speculation import SpeculativeConfig
from minimax_jax.loading.speculation import prepare_speculation
from minimax_jax.planning.deployment import Deployment
from tests import tiny
from tests.tiny_drafts import DRAFTS

_HEADS = {"vocab_size": 200064, "head_dim": 128, "rotary_dim": 64}
_TOWER = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
_M3_SCHEDULE = [0] * 3 + [1] * 57

M1 = tiny.M1
M2 = tiny.make_config(
    "m2-fp8",
    **_HEADS,
    num_hidden_layers=62,
    hidden_size=3072,
    num_attention_heads=48,
    num_key_value_heads=8,
    num_local_experts=256,
    num_experts_per_tok=8,
    intermediate_size=1536,
    max_position_embeddings=196608,
)


def m3(weights="m3-mxfp8", schedule=_M3_SCHEDULE):
    return tiny.make_config(
        weights,
        **_HEADS,
        num_hidden_layers=len(schedule),
        moe_layer_freq=schedule,
        hidden_size=6144,
        num_attention_heads=64,
        num_key_value_heads=4,
        num_local_experts=128,
        num_experts_per_tok=4,
        intermediate_size=3072,
        shared_intermediate_size=3072,
        dense_intermediate_size=12288,
        sparse_attention_config={
            "sparse_attention_freq": schedule,
            "sparse_index_dim": 128,
            "sparse_block_size": 128,
            "sparse_topk_blocks": 16,
        },
    ) | {"vision_config": _TOWER, "projector_hidden_size": 6144}


M2_EAGLE3 = DRAFTS["eagle3"] | {"method": "eagle3", "vocab_size": 200064, "draft_vocab_size": 32000, "head_dim": 128}
M2_EAGLE3 |= {"hidden_size": 3072, "num_attention_heads": 24, "num_key_value_heads": 8, "intermediate_size": 8192}
M2_EAGLE3 |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 30, 58]}}


def dspark(layers=(3, 17, 31, 45, 59), depth=5):
    sizes = _HEADS | {"hidden_size": 6144, "num_attention_heads": 64, "num_key_value_heads": 4, "sliding_window": 4096}
    sizes |= {"num_hidden_layers": depth, "dspark_target_layer_ids": list(layers), "dspark_ffn_hidden_size": 12288}
    sizes |= {"dspark_block_size": 7, "dspark_markov_rank": 256}
    return DRAFTS["dspark"] | {"method": "dspark", "text_config": DRAFTS["dspark"]["text_config"] | sizes}


def deploy(raw_config, count, gpu="h100", quantize=None, draft=None, groups=1, **limits):
    """`draft` is a draft's config, with its `method`."""
    config, speculation = parse_config(raw_config), None
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        if draft:
            print(json.dumps(draft), file=file, flush=True)
            asked = SpeculativeConfig(method=draft["method"], model=file.name if len(draft) > 1 else None)
            speculation = prepare_speculation(asked, "", None, config, needs_weights=False)
    return Deployment(
        config=config,
        tensors=expected_tensors(config),
        gpu_name=gpu,
        quantize=quantize,
        options=LoadOptions(tensor_parallel_size=count, data_parallel_size=groups),
        limits=Limits(**limits),
        speculation=speculation,
    )
