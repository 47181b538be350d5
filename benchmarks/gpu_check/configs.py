"""A small model of each family with the released head and block sizes, and a GPU's share of the released ones."""

from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.gpu_check import clock
from convert.config.dialects import parse_config
from convert.config.generation import GenerationConfig
from convert.config.model import Mixer, ModelConfig
from convert.quantizing.int4 import Int4Quantizer
from convert.tensors.names import is_stacked
from convert.tensors.specs import TensorSpec
from convert.tensors.table import expected_tensors
from minimax_jax.loading.dummy import RandomWeights

DEVICES = 8

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "rotary_dim": 64,
    "rope_theta": 10000,
    "rms_norm_eps": 1e-6,
    "intermediate_size": 256,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
_ROUTED = {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True}
HYBRID = _SIZES | {"architectures": ["MiniMaxM1ForCausalLM"], "attn_type_list": [0, 1], "postnorm": True}
M2 = (_SIZES | _ROUTED) | {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "qk_norm_type": "per_layer",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
_M3_TEXT = (_SIZES | _ROUTED) | {
    "qk_norm_type": "per_head",
    "use_gemma_norm": True,
    "hidden_act": "swigluoai",
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "moe_layer_freq": [0, 1],
    "dense_intermediate_size": 256,
    "shared_intermediate_size": 256,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.0,
    "sparse_attention_config": {
        "use_sparse_attention": True,
        "sparse_attention_freq": [0, 1],
        "sparse_disable_index_value": [0, 1],
        "sparse_index_dim": 128,
        "sparse_num_index_heads": 1,
        "sparse_block_size": 128,
        "sparse_topk_blocks": 2,
        "sparse_init_block": 0,
        "sparse_local_block": 1,
        "sparse_score_type": "max",
    },
}
M3 = {
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "text_config": _M3_TEXT,
    "quantization_config": {
        "quant_method": "mxfp8",
        "weight_block_size": [1, 32],
        "moe_quant_algo": "NVFP4",
        "moe_quant_format": "nvfp4-pack-quantized",
        "group_size": 16,
    },
}


class Family(NamedTuple):
    small: dict[str, Any]
    released: dict[str, Any]
    """The settings of `ModelConfig` in which the release differs."""
    layers: tuple[Mixer, ...]
    """A few of its layers, in the release's proportions."""
    kernels: tuple[str, ...]


def _sizes(hidden: int, heads: int, kv_heads: int, experts: int, chosen: int, width: int) -> dict[str, Any]:
    attention = {"vocab_size": 200064, "hidden_size": hidden, "num_heads": heads, "num_kv_heads": kv_heads}
    return attention | {"num_experts": experts, "experts_per_token": chosen, "expert_width": width}


_M2_SIZES = _sizes(3072, 48, 8, 256, 8, 1536)
_M3_SIZES = _sizes(6144, 64, 4, 128, 4, 3072) | {"shared_width": 3072}
_ALWAYS = ("rope", "router")
FAMILIES = {
    "M1, bfloat16": Family(
        HYBRID,
        _sizes(6144, 64, 8, 32, 2, 9216),
        ("lightning",) * 7 + ("softmax",),
        (*_ALWAYS, "lightning", "attention", "matmul bfloat16"),
    ),
    "M2, FP8 blocks": Family(M2, _M2_SIZES, ("softmax",) * 4, (*_ALWAYS, "attention", "matmul FP8 blocks")),
    "M2, int4": Family(
        M2 | {"quantization_config": Int4Quantizer.config},
        _M2_SIZES,
        ("softmax",) * 4,
        (*_ALWAYS, "attention", "matmul int4"),
    ),
    "M3, MXFP8": Family(
        M3 | {"quantization_config": {"quant_method": "mxfp8"}},
        _M3_SIZES,
        ("sparse",) * 4,
        (*_ALWAYS, "sparse", "matmul MXFP8"),
    ),
    "M3.1, NVFP4": Family(M3, _M3_SIZES, ("sparse",) * 4, (*_ALWAYS, "sparse", "matmul MXFP8", "matmul NVFP4")),
}


def one_share(family: Family, mixers: tuple[Mixer, ...]) -> RandomWeights:
    """The first of eight devices' part of these layers, as a model for one device. The interpreter gets a small one.

    Its router still chooses among all the experts, so it computes as many of the choices as that device would.
    """
    config = replace(parse_config(family.small), mixers=mixers, dense_layers=())
    if not clock.on_gpu():
        return RandomWeights.of(config)
    return _cut(replace(config, **family.released, sparse=config.sparse and replace(config.sparse, top_blocks=16)))


def _cut(config: ModelConfig) -> RandomWeights:
    split = {name: getattr(config, name) // DEVICES for name in ("vocab_size", "num_heads", "shared_width")}
    config = replace(config, num_kv_heads=max(config.num_kv_heads // DEVICES, 1), **split)
    tensors = {
        name: TensorSpec((spec.shape[0] // DEVICES, *spec.shape[1:]), spec.dtype) if is_stacked(name) else spec
        for name, spec in expected_tensors(config).items()
    }
    return RandomWeights(config, tensors, GenerationConfig(), None)
