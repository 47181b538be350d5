"""The same weights as a GGUF file for llama.cpp. It needs the gguf package."""

import re
from pathlib import Path

import gguf
import numpy as np
from jaxtyping import Float, Int32

from benchmarks.cpu.shapes import Shape
from convert import open_checkpoint
from convert.config.model import ModelConfig
from convert.tensors import forms
from minimax_jax.verify.variants import read_whole

_ARCHITECTURES = {"hybrid": "minimax-01", "m2": "minimax-m2", "m3": "minimax-m3", "demo": "llama"}
_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.out_proj": "attn_output",
    "self_attn.output_gate": "attn_gate",
    "self_attn.norm": "attn_norm_2",
    "block_sparse_moe.gate": "ffn_gate_inp",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"self_attn.index_{part}": f"indexer.{part}" for part in ("q_proj", "k_proj", "q_norm", "k_norm")},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in _PARTS},
    **{f"block_sparse_moe.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in _PARTS},
    **{f"block_sparse_moe.experts.{ours}": f"ffn_{part}_exps" for part, ours in _PARTS.items()},
}
_SIGMOID = 2


def write_gguf(shape: Shape, folder: Path) -> None:
    """Writes beside `folder`, under its name."""
    checkpoint, architecture = open_checkpoint(folder), _ARCHITECTURES[shape.family]
    writer = gguf.GGUFWriter(folder.with_suffix(".gguf"), architecture)
    writer.add_tokenizer_model("none")
    add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for key, value in _settings(shape.config).items():
        add[type(value)](f"{architecture}.{key}", value)
    for name in checkpoint.tensors:
        values = read_whole(checkpoint, name)
        if shape.family == "demo":
            if "e_score" in name or "moe.gate" in name:
                continue
            name, values = _as_llama(name, values, shape.config)
        if name.endswith(forms.SCALE):
            continue
        if name.endswith(forms.PACKED):
            blocks = q4_0_blocks(values, read_whole(checkpoint, name.replace(forms.PACKED, forms.SCALE)))
            writer.add_tensor(_rename(name.removesuffix("_packed")), blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
        elif values.ndim == 1 or values.dtype == np.float32:
            offset = shape.config.norm_offset if name.endswith("norm.weight") else 0
            writer.add_tensor(_rename(name), values.astype(np.float32) + offset)
        else:
            writer.add_tensor(_rename(name), values.view(np.uint16), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def q4_0_blocks(packed: Int32[np.ndarray, "*rows words"], scales: Float[np.ndarray, "*rows groups"]) -> np.ndarray:
    """The same codes and scales. A block is a float16, and then each of 16 codes with the one 16 after it."""
    pairs = packed.view(np.uint8).reshape(*scales.shape, 16)
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*scales.shape, 2, 16)
    blocks = scales.astype(np.float16)[..., None].view(np.uint8), codes[..., 0, :] | codes[..., 1, :] << 4
    return np.concatenate(blocks, axis=-1).reshape(*scales.shape[:-1], -1)


def _as_llama(name: str, values: np.ndarray, config: ModelConfig) -> tuple[str, np.ndarray]:
    """The lone expert is its MLP, and it rotates neighbouring channels."""
    for part, ours in _PARTS.items():
        if (matrix := f"block_sparse_moe.experts.{ours}") in name:
            return name.replace(matrix, f"mlp.{part}_proj"), values[0]
    if "q_proj" in name or "k_proj" in name:
        return name, values.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2).reshape(
            values.shape
        )
    return name, values


def _rename(name: str) -> str:
    (layer, rest), *_ = re.findall(r"(?:layers\.(\d+)\.)?(.+)", name)
    theirs = "exp_probs_b.bias" if rest.endswith("bias") else _NAMES[rest.removesuffix(".weight")] + ".weight"
    return f"blk.{layer}.{theirs}" if layer else theirs


def _settings(config: ModelConfig) -> dict[str, bool | int | float]:
    settings: dict[str, bool | int | float] = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_positions,
        "block_count": config.num_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.dense_width or config.expert_width,
        "expert_feed_forward_length": config.expert_width,
        "expert_count": config.num_experts,
        "expert_used_count": config.experts_per_token,
        "expert_gating_func": _SIGMOID,
        "attention.head_count": config.num_heads,
        "attention.head_count_kv": config.num_kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.norm_eps,
        "rope.dimension_count": config.rotary_dim,
        "rope.freq_base": float(config.rope_theta),
    }
    if config.num_experts == 1:
        return {key: value for key, value in settings.items() if not key.startswith("expert")}
    if "lightning" in config.mixers:
        del settings["expert_gating_func"]
        settings |= {"residual_scale": config.mlp_residual.alpha, "full_attention_interval": config.num_layers}
    if config.sparse:
        settings |= {
            "leading_dense_block_count": len(config.dense_layers),
            "expert_shared_count": 1,
            "expert_weights_scale": config.routed_scale,
            "expert_weights_norm": True,
            "attention.indexer.head_count": config.num_kv_heads,
            "attention.indexer.key_length": config.sparse.index_dim,
            "attention.indexer.top_k": config.sparse.top_blocks,
            "attention.indexer.block_size": config.sparse.block_size,
            "attention.indexer.local_blocks": config.sparse.local_blocks,
        }
    return settings
