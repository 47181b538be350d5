"""The models that are timed: one of each family with random weights, m2 in 4 bits, and the demo's trained one."""

import json
import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import save_file

from convert import convert_checkpoint
from convert.config.dialects import parse_config
from convert.config.model import ModelConfig
from convert.quantizing.weights import Quantize, quantized_config
from convert.restate import restate_llama
from convert.tensors.names import is_stacked, released_names
from convert.tensors.specs import TensorSpec
from convert.tensors.table import expected_tensors
from minimax_jax.demo import SOURCE


@dataclass(frozen=True)
class Shape:
    family: str
    text: dict[str, Any]
    """The settings of the language model."""
    prompt: int
    quantize: Quantize | None = None

    @property
    def name(self) -> str:
        return f"{self.family}-{self.quantize}" if self.quantize else self.family

    @property
    def raw(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        if self.family != "m3":
            return self.text
        vision = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
        return {
            "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
            "text_config": self.text,
            "vision_config": vision,
            "projector_hidden_size": 64,
        }

    @property
    def config(self) -> ModelConfig:
        config = parse_config(self.raw)
        return quantized_config(config, self.quantize) if self.quantize else config

    def changed(self, **settings: Any) -> Self:
        return replace(self, text=self.text | settings)

    def shrunk(self) -> Self:
        """Small enough to show in seconds that the benchmark runs. Its times mean nothing."""
        lists = {key: value[-2:] for key, value in self.text.items() if key == "attn_type_list"}
        sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_local_experts": 8}
        sizes |= {"shared_intermediate_size": 128} if self.family == "m3" else {"num_hidden_layers": 2}
        return replace(self.changed(**sizes, **lists), prompt=32)


_COMMON = {
    "vocab_size": 32000,
    "hidden_size": 768,
    "head_dim": 128,
    "rotary_dim": 64,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
_SIGMOID_ROUTER = {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True, "num_local_experts": 64}
_HYBRID = _COMMON | {
    "architectures": ["MiniMaxM1ForCausalLM"],
    "num_hidden_layers": 8,
    "attn_type_list": [0] * 7 + [1],
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "num_local_experts": 32,
    "num_experts_per_tok": 2,
    "intermediate_size": 1152,
    "postnorm": True,
    **{f"layernorm_{part}_alpha": 160**0.25 for part in ("full_attention", "linear_attention", "mlp")},
    "rope_theta": 1e7,
    "rms_norm_eps": 1e-5,
}
_M2 = (_COMMON | _SIGMOID_ROUTER) | {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "num_hidden_layers": 8,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 8,
    "intermediate_size": 384,
    "rope_theta": 5e6,
    "rms_norm_eps": 1e-6,
}
_M3 = (_COMMON | _SIGMOID_ROUTER) | {
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 4,
    "intermediate_size": 384,
    "shared_intermediate_size": 384,
    "dense_intermediate_size": 1536,
    "n_shared_experts": 1,
    "moe_layer_freq": [0, 1, 1, 1],
    "routed_scaling_factor": 2.0,
    "qk_norm_type": "per_head",
    "use_gemma_norm": True,
    "hidden_act": "swigluoai",
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_theta": 5e6,
    "rms_norm_eps": 1e-6,
    "sparse_attention_config": {
        "use_sparse_attention": True,
        "sparse_attention_freq": [0, 1, 1, 1],
        "sparse_disable_index_value": [0, 1, 1, 1],
        "sparse_index_dim": 128,
        "sparse_num_index_heads": 2,
        "sparse_block_size": 128,
        "sparse_topk_blocks": 16,
        "sparse_init_block": 0,
        "sparse_local_block": 1,
        "sparse_score_type": "max",
    },
}
_DEMO = {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "vocab_size": 49152,
    "hidden_size": 576,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "rotary_dim": 64,
    "rope_theta": 1e5,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "num_experts_per_tok": 1,
    "intermediate_size": 1536,
}
_DEMO |= _SIGMOID_ROUTER | {"use_qk_norm": False, "num_local_experts": 1}
"""SmolLM2 with one expert and its own heads, so that the peers, which run it as Llama, do the same work."""
_ALL = Shape("hybrid", _HYBRID, 2048), Shape("m2", _M2, 2048), Shape("m2", _M2, 2048, "int4"), Shape("m3", _M3, 8192)
SHAPES = {shape.name: shape for shape in (*_ALL, Shape("demo", _DEMO, 2048))}


def write_checkpoint(shape: Shape, folder: Path) -> Path:
    folder.parent.mkdir(parents=True, exist_ok=True)
    if shape.family == "demo":
        return restate_llama(SOURCE, folder, experts=1)
    if shape.quantize:
        plain = write_checkpoint(replace(shape, quantize=None), folder.with_name(f"{folder.name}-bfloat16"))
        return convert_checkpoint(plain, folder, quantize=shape.quantize)
    config, tensors = shape.config, {}
    for name, spec in expected_tensors(config).items():
        values = _draw(config, name, spec)
        tensors |= dict(zip(released_names(config, name), values if is_stacked(name) else [values], strict=True))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(shape.raw))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _draw(config: ModelConfig, name: str, spec: TensorSpec) -> np.ndarray:
    """Embeddings are as large as any layer's update, so tokens stay distinct and spread over the experts."""
    if len(spec.shape) == 1:
        return np.full(spec.shape, 0 if name.endswith("bias") else 1 - config.norm_offset, spec.dtype)
    bound = math.sqrt(3 / (1 if name.startswith("embed") else spec.shape[-1]))
    levels = np.linspace(-bound, bound, 256).astype(spec.dtype)
    return levels[np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=spec.shape, dtype=np.uint8)]
