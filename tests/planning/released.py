"""Configs with the sizes of the released models."""

from convert.config.dialects import parse_config
from convert.tensors.table import expected_tensors
from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.planning.deployment import Deployment
from tests import tiny

_HEADS = {"vocab_size": 200064, "head_dim": 128, "rotary_dim": 64}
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
    )


def deploy(raw_config, count, gpu="h100", quantize=None, **limits):
    config = parse_config(raw_config)
    return Deployment(
        config=config,
        tensors=expected_tensors(config),
        gpu_name=gpu,
        quantize=quantize,
        options=LoadOptions(tensor_parallel_size=count),
        limits=Limits(**limits),
    )
