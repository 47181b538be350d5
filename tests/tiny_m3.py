"""The M3 members of `tiny.MODELS`, whose configs nest and whose tensors have their own names and formats."""

import ml_dtypes
import numpy as np

_TEXT = {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "vocab_size": 288,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rotary_dim": 8,
    "rope_theta": 10000,
    "max_position_embeddings": 1048576,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "attention_output_gate": False,
    "hidden_act": "swigluoai",
    "swiglu_alpha": 1.702,
    # Gates have about unit variance, so this clamps a sixth of them and a third of the up projections.
    "swiglu_limit": 1.0,
    "moe_layer_freq": [0, 1, 1],
    "dense_intermediate_size": 128,
    "intermediate_size": 96,
    "shared_intermediate_size": 32,
    "n_shared_experts": 1,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "routed_scaling_factor": 2.0,
    "sparse_attention_config": {
        "use_sparse_attention": True,
        "sparse_attention_freq": [0, 1, 1],
        "sparse_disable_index_value": [0, 1, 1],
        "sparse_index_dim": 16,
        "sparse_num_index_heads": 2,
        "sparse_block_size": 8,
        "sparse_topk_blocks": 4,
        "sparse_init_block": 0,
        "sparse_local_block": 1,
        "sparse_score_type": "max",
    },
}
_M3 = {
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "model_type": "minimax_m3_vl",
    "text_config": _TEXT,
    "vision_config": {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2},
    "projector_hidden_size": 64,
    "image_token_index": 286,
    "video_token_index": 287,
}
_MXFP8 = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
_NVFP4 = _MXFP8 | {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized", "group_size": 16}

_VISION = {
    "vision_tower.vision_model.embeddings.patch_embedding.weight": (12, 3, 2, 14, 14),
    "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj.weight": (12, 12),
    "multi_modal_projector.linear_1.bias": (64,),
    "patch_merge_mlp.linear_2.weight": (64, 64),
}


def with_overrides(config: dict, overrides: dict) -> dict:
    """Overrides go into `text_config`, except `quantization_config`, which the releases keep outside it.

    `sparse_attention_config` is merged into the model's own. Schedules that are not overridden repeat to the depth,
    and there is an index head for each KV head unless the override says otherwise.
    """
    overrides = dict(overrides)
    outer = {"quantization_config": overrides.pop("quantization_config")} if "quantization_config" in overrides else {}
    base, changes = config["text_config"], overrides.get("sparse_attention_config") or {}
    text = base | overrides

    def repeated(schedule):
        return [schedule[layer % len(schedule)] for layer in range(text["num_hidden_layers"])]

    sparse = base["sparse_attention_config"]
    schedule = changes.get("sparse_attention_freq") or repeated(sparse["sparse_attention_freq"])
    implied = {
        "sparse_attention_freq": schedule,
        "sparse_disable_index_value": schedule,
        "sparse_num_index_heads": text["num_key_value_heads"],
    }
    text["sparse_attention_config"] = sparse | implied | changes
    text["moe_layer_freq"] = overrides.get("moe_layer_freq", repeated(base["moe_layer_freq"]))
    return config | outer | {"text_config": text}


MODELS = {
    "m3": _M3,
    "m3-mxfp8": _M3 | {"quantization_config": _MXFP8},
    "m3-nvfp4": with_overrides(
        _M3,
        {
            "num_hidden_layers": 2,
            "sparse_attention_config": {"sparse_attention_freq": [1, 1], "sparse_enable_kv_share": False},
            "quantization_config": _NVFP4,
        },
    ),
}


def make_tensors(config: dict) -> dict[str, np.ndarray]:
    """Random weights under the released names, scaled so that every sublayer moves the logits."""
    random = np.random.RandomState(0)
    text, quantization = config["text_config"], config.get("quantization_config") or {}
    sparse, hidden, head = text["sparse_attention_config"], text["hidden_size"], text["head_dim"]
    queries, keys, index = (
        text["num_attention_heads"] * head,
        text["num_key_value_heads"] * head,
        sparse["sparse_index_dim"],
    )
    tensors = {}

    def norm(name, size):
        tensors[f"{name}.weight"] = random.uniform(-0.4, 0.4, size).astype(ml_dtypes.bfloat16)

    def matrix(name, rows, columns, dtype=ml_dtypes.bfloat16, gain=1.0):
        tensors[f"{name}.weight"] = (random.randn(rows, columns) * gain / columns**0.5).astype(dtype)

    def mxfp8(name, rows, columns):
        tensors[f"{name}.weight"] = (random.randn(rows, columns) * 64).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        exponents = round(np.log2(1 / 64 / columns**0.5)) + random.randint(-1, 2, (rows, columns // 32))
        tensors[f"{name}.weight_scale_inv"] = (127 + exponents).astype(np.uint8)

    def nvfp4(name, rows, columns):
        # Codes drawn evenly have a root mean square near 3.
        size = random.uniform(50, 250)
        scales = size * random.uniform(0.5, 1.5, (rows, columns // 16))
        tensors[f"{name}.weight_packed"] = random.randint(0, 256, (rows, columns // 2)).astype(np.uint8)
        tensors[f"{name}.weight_scale"] = scales.astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}.weight_global_scale"] = np.array([3 * size * columns**0.5], np.float32)
        tensors[f"{name}.input_global_scale"] = random.uniform(2, 9, 1).astype(np.float32)

    projection = mxfp8 if quantization else matrix
    expert_projection = nvfp4 if "moe_quant_algo" in quantization else projection

    def mlp(name, width):
        projection(f"{name}.gate_proj", width, hidden)
        projection(f"{name}.up_proj", width, hidden)
        projection(f"{name}.down_proj", hidden, width)

    def moe(name, experts, width):
        matrix(f"{name}.gate", experts, hidden, np.float32, gain=2.0)
        if text["use_routing_bias"]:
            tensors[f"{name}.e_score_correction_bias"] = random.uniform(8.0, 8.2, experts).astype(np.float32)
        for expert in range(experts):
            expert_projection(f"{name}.experts.{expert}.w1", width, hidden)
            expert_projection(f"{name}.experts.{expert}.w2", hidden, width)
            expert_projection(f"{name}.experts.{expert}.w3", width, hidden)
        if text["n_shared_experts"] and text["shared_intermediate_size"]:
            mlp(f"{name}.shared_experts", text["shared_intermediate_size"])

    matrix("language_model.model.embed_tokens", text["vocab_size"], hidden, gain=hidden**0.5)
    schedules = zip(sparse["sparse_attention_freq"], text["moe_layer_freq"], strict=True)
    for number, (is_sparse, has_experts) in enumerate(schedules):
        layer = f"language_model.model.layers.{number}"
        attention = f"{layer}.self_attn"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        projection(f"{attention}.q_proj", queries, hidden)
        projection(f"{attention}.k_proj", keys, hidden)
        projection(f"{attention}.v_proj", keys, hidden)
        projection(f"{attention}.o_proj", hidden, queries)
        norm(f"{attention}.q_norm", head)
        norm(f"{attention}.k_norm", head)
        if is_sparse:
            projection(f"{attention}.index_q_proj", sparse["sparse_num_index_heads"] * index, hidden)
            projection(f"{attention}.index_k_proj", index, hidden)
            norm(f"{attention}.index_q_norm", index)
            norm(f"{attention}.index_k_norm", index)
        if has_experts:
            moe(f"{layer}.block_sparse_moe", text["num_local_experts"], text["intermediate_size"])
        else:
            mlp(f"{layer}.mlp", text["dense_intermediate_size"])
    norm("language_model.model.norm", hidden)
    if not text["tie_word_embeddings"]:
        matrix("language_model.lm_head", text["vocab_size"], hidden)
    return tensors | {name: random.randn(*shape).astype(ml_dtypes.bfloat16) for name, shape in _VISION.items()}
