"""A small model of each family, with the released head and block sizes and random weights, through the whole engine."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu_check import clock
from benchmarks.gpu_check.workers import Result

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
_HYBRID = _SIZES | {"architectures": ["MiniMaxM1ForCausalLM"], "attn_type_list": [0, 1], "postnorm": True}
_M2 = (_SIZES | _ROUTED) | {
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
_M3 = {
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

MODELS: dict[str, tuple[dict[str, Any], dict[str, Any], float]] = {
    "model: hybrid, bfloat16": (_HYBRID, {}, 0.03),
    "model: M2, FP8 blocks and activations": (_M2, {"fp8_activations": True}, 0.09),
    "model: M3, MXFP8 and NVFP4, FP8 cache": (_M3, {"kv_cache_dtype": "fp8"}, 0.04),
}
"""Each one's config, its options, and the median error in its logits that always passes."""


def check_model(name: str) -> Result:
    """The kernels in bfloat16 against XLA in float32, on the same weights, in chunked prefill and in decode.

    The options have an error of their own, so the kernels also pass within 1.5 times XLA's error under the same ones.
    """
    from minimax_jax import LLM

    config, options, tolerance = MODELS[name]
    length, chunk, decoded = (700, 256, 400) if clock.on_gpu() else (16, 16, 3)
    tokens = np.random.default_rng(0).integers(0, 256, length).tolist()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        shared: Any = {"load_format": "dummy", "tensor_parallel_size": 1, "max_model_len": 1024, "max_num_seqs": 2}
        exact = LLM(path, dtype="float32", kernels="xla", **shared).logits(tokens)
        ours, xla = (LLM(path, dtype="bfloat16", kernels=each, **shared, **options) for each in ("pallas", "xla"))

    def median_error(llm: LLM, count: int, chunk_size: int) -> float:
        gap = llm.logits(tokens[:count], chunk_size) - exact[:count]
        return float(np.median(np.linalg.norm(gap, axis=1) / np.linalg.norm(exact[:count], axis=1)))

    errors = {"prefill": median_error(ours, length, chunk), "decode": median_error(ours, decoded, 1)}
    xla_error = median_error(xla, length, chunk)
    limit = max(tolerance, 1.5 * xla_error)
    result: Result = {"error": float(np.max(list(errors.values()))), "errors": errors, "xla_error": xla_error}
    return result if result["error"] <= limit else result | {"failed": f"errors of {errors}, over {limit:.3f}"}
