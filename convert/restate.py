"""A Llama checkpoint restated as an M2 checkpoint that computes the same function.

No MiniMax model is small, so this is how a small trained model gets to run through the M2 code. M2 without its QK norm,
rotating whole heads, has Llama's attention. Each expert is the MLP with its intermediate channels shuffled, and the
routing weights sum to one, so any routing gives the MLP's output while a mix-up between experts' matrices does not.
"""

import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np

from convert.config.dialects import parse_config, parse_rope
from convert.config.json_object import JsonObject
from convert.config.model import ModelConfig
from convert.errors import CheckpointError
from convert.hf.files import CONFIG_FILE, read_companions, read_raw_config
from convert.hf.hub import locate
from convert.hf.shards import ShardTensor, read_headers
from convert.hf.writing import by_layer, write_shards
from convert.io.files import StrPath, write_json
from convert.io.staging import resolve_destination, staged
from convert.tensors.specs import TensorSpec
from convert.tensors.table import check_tensors

# Three experts shard over three devices, as SmolLM2-135M's nine query heads and three KV heads do.
_EXPERTS = 3
_EXPERTS_PER_TOKEN = 2

_MLP = re.compile(r"(?P<layer>model\.layers\.\d+)\.mlp\.(?P<matrix>gate|up|down)_proj\.weight")
_EXPERT_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}


def restate_llama(
    source: StrPath, destination: StrPath, *, revision: str | None = None, experts: int = _EXPERTS
) -> Path:
    """Writes a Llama folder or Hub id as an M2 Hugging Face folder, which appears only when it is whole.

    With one expert, a token takes as much work as in the original.
    """
    destination = resolve_destination(destination)
    with staged(destination) as folder:
        origin = locate(source, _restate_config, revision)
        raw = _restate_config(origin, experts)
        config = parse_config(raw)
        llama = read_headers(origin)
        _check(llama, config)

        folder.mkdir()
        write_json(folder / CONFIG_FILE, raw)
        for name, contents in read_companions(origin).items():
            (folder / name).write_bytes(contents)
        _write_weights(folder, llama, config)
    return destination


def _restate_config(folder: Path, experts: int = _EXPERTS) -> dict[str, Any]:
    llama = JsonObject(read_raw_config(folder), CONFIG_FILE)
    llama.require("architectures")
    llama.only("architectures", ["LlamaForCausalLM"])
    llama.only("hidden_act", "silu")
    for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
        llama.only(key, False)
    for key in ("quantization_config", "sliding_window"):
        llama.only(key)

    heads, layers = llama.integer("num_attention_heads"), llama.integer("num_hidden_layers")
    head_dim = llama.integer("head_dim", llama.integer("hidden_size") // heads)
    rotary_dim, rope_theta = parse_rope(llama, head_dim, default_theta=10000.0)
    if rotary_dim != head_dim:
        raise CheckpointError(
            f"{CONFIG_FILE} rotates only part of each head (rotary_dim or partial_rotary_factor), which Llama never "
            "does. Use a plain Llama checkpoint."
        )
    restated = {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "vocab_size": llama.integer("vocab_size"),
        "hidden_size": llama.integer("hidden_size"),
        "intermediate_size": llama.integer("intermediate_size"),
        "hidden_act": "silu",
        "num_hidden_layers": layers,
        "attn_type_list": [1] * layers,
        "num_attention_heads": heads,
        "num_key_value_heads": llama.integer("num_key_value_heads", heads),
        "head_dim": head_dim,
        "rotary_dim": head_dim,
        "rope_theta": rope_theta,
        "use_qk_norm": False,
        "rms_norm_eps": llama.positive("rms_norm_eps", 1e-6),
        "max_position_embeddings": llama.integer("max_position_embeddings", 2048),
        "tie_word_embeddings": llama.flag("tie_word_embeddings", False),
        "num_local_experts": experts,
        "num_experts_per_tok": min(_EXPERTS_PER_TOKEN, experts),
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    }
    parse_config(restated)
    return restated


def _restated_names(name: str, config: ModelConfig) -> list[str]:
    if mlp := _MLP.fullmatch(name):
        matrix = _EXPERT_MATRICES[mlp["matrix"]]
        return [
            f"{mlp['layer']}.block_sparse_moe.experts.{expert}.{matrix}.weight" for expert in range(config.num_experts)
        ]
    return [name]


def _router(layer: str, config: ModelConfig, random: np.random.RandomState) -> dict[str, np.ndarray]:
    """Scores that differ from token to token, so that every expert gets work, yet stay far from underflow."""
    gate = random.randn(config.num_experts, config.hidden_size) / config.hidden_size**0.5
    bias = random.uniform(-0.01, 0.01, config.num_experts)
    return {
        f"{layer}.block_sparse_moe.gate.weight": gate.astype(np.float32),
        f"{layer}.block_sparse_moe.e_score_correction_bias": bias.astype(np.float32),
    }


def _check(llama: dict[str, ShardTensor], config: ModelConfig) -> None:
    """Checks the tensors that would be written, from the headers alone."""
    specs = {restated: tensor.spec for name, tensor in llama.items() for restated in _restated_names(name, config)}
    for layer in range(config.num_layers):
        router = _router(f"model.layers.{layer}", config, np.random.RandomState(0))
        specs |= {name: TensorSpec(values.shape, values.dtype) for name, values in router.items()}
    check_tensors(config, specs)


def _write_weights(folder: Path, llama: dict[str, ShardTensor], config: ModelConfig) -> None:
    random, layers = np.random.RandomState(0), by_layer(llama)

    def restate(prefix: str | None, names: list[str]) -> dict[str, np.ndarray]:
        tensors = _router(prefix, config, random) if prefix else {}
        orders = [random.permutation(config.expert_width) for _ in range(config.num_experts)]
        for name in names:
            values = llama[name].read()
            if mlp := _MLP.fullmatch(name):
                axis = 1 if mlp["matrix"] == "down" else 0
                tensors |= zip(
                    _restated_names(name, config), (values.take(order, axis) for order in orders), strict=True
                )
            else:
                tensors[name] = values
        return tensors

    write_shards(folder, itertools.starmap(restate, layers.items()), len(layers))
