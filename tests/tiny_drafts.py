"""Tiny random drafts in the published layouts, for the targets of `tiny.MODELS`."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

_LLAMA = {"model_type": "llama", "hidden_size": 64, "vocab_size": 288, "num_hidden_layers": 1, "hidden_act": "silu"}
_LLAMA |= {"num_attention_heads": 4, "head_dim": 16, "intermediate_size": 96, "rope_theta": 5000, "rms_norm_eps": 1e-5}
_EAGLE3 = _LLAMA | {"architectures": ["LlamaForCausalLMEagle3"]}
_LAYERS = "eagle_aux_hidden_state_layer_ids"

DRAFTS = {
    # As M2.5's: a smaller vocabulary, and layers that are counted by their outputs.
    "eagle3": _EAGLE3 | {"num_key_value_heads": 2, "draft_vocab_size": 96, "eagle_config": {_LAYERS: [1, 0, 1]}},
    # As M3's: its own embedding, a KV head for each head, and the default layers.
    "eagle3-norms": _EAGLE3 | {"num_key_value_heads": 4, "fc_norm": True, "norm_output": True},
    "eagle3-speculators": {
        "architectures": ["Eagle3DraftModel"],
        "transformer_layer_config": _LLAMA | {"num_key_value_heads": 1},
        "norm_before_fc": True,
        "norm_before_residual": True,
        _LAYERS: [1, 2, 4],
    },
    "dspark": {
        "architectures": ["DSparkMiniMaxDraftModel"],
        "quantization_config": {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
        "text_config": {
            **{"hidden_size": 64, "vocab_size": 288, "num_hidden_layers": 2, "intermediate_size": 96},
            **{
                "num_attention_heads": 8,
                "num_key_value_heads": 2,
                "head_dim": 16,
                "rotary_dim": 8,
                "rope_theta": 10000,
            },
            **{"rms_norm_eps": 1e-6, "hidden_act": "swigluoai", "swiglu_alpha": 1.702, "swiglu_limit": 1.0},
            **{"dspark_block_size": 4, "dspark_noise_token_id": 285, "dspark_markov_rank": 8, "sliding_window": 20},
            **{"dspark_ffn_hidden_size": 128, "dspark_target_layer_ids": [0, 1], "dspark_use_dense_ffn": True},
        },
    },
}
TARGETS = {"eagle3": "m2", "eagle3-norms": "m3", "eagle3-speculators": "hybrid", "dspark": "m2"}
"""Those for which tests/data/drafts.npz has the logits. DSpark's has two layers, so that it reads the last."""
AUX_LAYERS = {"eagle3": [2, 1, 2], "eagle3-norms": [2, 1, 0], "eagle3-speculators": [1, 2, 4], "dspark": [1, 2]}
PROMPT, ANCHORS, LENGTH = np.random.RandomState(7).randint(0, 256, 122).tolist(), [122, 126, 128, 129, 133], 3
"""Those logits are of drafts of this length, from these positions of the target's greedy reply to this prompt."""


def write_draft(folder, name, edit=None, **overrides):
    folder, tensors = Path(folder), make_tensors(name)
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    config = DRAFTS[name]
    config = config | ({"text_config": config["text_config"] | overrides} if "text_config" in config else overrides)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def make_tensors(name):
    random, config, tensors = np.random.RandomState(1), DRAFTS[name], {}
    text, is_dspark = config.get("text_config") or config.get("transformer_layer_config") or config, name == "dspark"
    queries, keys = 16 * text["num_attention_heads"], 16 * text["num_key_value_heads"]

    def norm(name, size=64):
        tensors[f"{name}.weight"] = (random.uniform(-0.4, 0.4, size) + (not is_dspark)).astype(ml_dtypes.bfloat16)

    def matrix(name, rows, columns, gain=1.0):
        if is_dspark and name.endswith("_proj"):
            tensors[f"{name}.weight"] = (64 * random.randn(rows, columns)).astype(ml_dtypes.float8_e4m3fn)
            tensors[f"{name}.weight_scale_inv"] = random.randint(117, 120, (rows, columns // 32)).astype(np.uint8)
        else:
            tensors[f"{name}.weight"] = (random.randn(rows, columns) * gain / columns**0.5).astype(ml_dtypes.bfloat16)

    def layer(name, inputs, width):
        for part, rows, columns in [
            ("q", queries, inputs),
            ("k", keys, inputs),
            ("v", keys, inputs),
            ("o", 64, queries),
        ]:
            matrix(f"{name}.self_attn.{part}_proj", rows, columns)
        for part, rows, columns in [("gate", width, 64), ("up", width, 64), ("down", 64, width)]:
            matrix(f"{name}.mlp.{part}_proj", rows, columns)
        norm(f"{name}.input_layernorm"), norm(f"{name}.post_attention_layernorm")

    matrix("fc", 64, 64 * len(AUX_LAYERS[name]))
    if is_dspark:
        for each in ("layers.0.decoder_layer", "layers.1.decoder_layer"):
            layer(each, 64, 128), norm(f"{each}.self_attn.q_norm", 16), norm(f"{each}.self_attn.k_norm", 16)
        norm("hidden_norm"), norm("final_norm"), matrix("confidence_head.proj", 1, 72)
        matrix("markov_head.markov_w1", 288, 8, gain=3), matrix("markov_head.markov_w2", 288, 8)
        tensors["confidence_head.proj.bias"] = np.zeros(1, ml_dtypes.bfloat16)
        return {f"language_model.model.dspark.{key}": value for key, value in tensors.items()}

    first, vocab = "midlayer" if name == "eagle3" else "layers.0", config.get("draft_vocab_size", 288)
    layer(first, 128, 96), norm(f"{first}.hidden_norm"), norm("norm"), matrix("lm_head", vocab, 64)
    if vocab < 288:
        ids = np.sort(random.permutation(256)[:vocab])
        tensors |= {"d2t": ids - np.arange(vocab), "t2d": np.isin(np.arange(288), ids)}
    if config.get("fc_norm"):
        norm("fc_norm.0"), norm("fc_norm.1"), norm("fc_norm.2"), matrix("embed_tokens", 288, 64, gain=8)
    if config.get("norm_before_fc"):
        norm("input_norm", 192)
    return tensors
