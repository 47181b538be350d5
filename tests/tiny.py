"""Tiny random checkpoints in the released layouts, written without the code that they test."""

import json
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import tiny_m3

DATA = Path(__file__).parent / "data"
STOP_TOKEN = 256
SPECIAL_TOKENS = ("<|end|>", "<|system|>", "<|user|>", "<|assistant|>")
"""Their ids count up from `STOP_TOKEN`. Ids below it are the bytes of the same value; later rows have no token."""

CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}"
    "<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

_COMMON = {
    "vocab_size": 288,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rotary_dim": 8,
    "rope_theta": 10000,
    "hidden_act": "silu",
    "intermediate_size": 48,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 10240000,
    "tie_word_embeddings": False,
    "sliding_window": None,
    "shared_intermediate_size": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_HYBRID = _COMMON | {
    "architectures": ["MiniMaxM1ForCausalLM"],
    "model_type": "minimax_m1",
    "num_hidden_layers": 4,
    "attn_type_list": [0, 0, 0, 1],
    "rms_norm_eps": 1e-5,
    "postnorm": True,
    "layernorm_linear_attention_alpha": 2.1,
    "layernorm_linear_attention_beta": 0.8,
    "layernorm_full_attention_alpha": 1.6,
    "layernorm_full_attention_beta": 1.3,
    "layernorm_mlp_alpha": 1.9,
    "layernorm_mlp_beta": 1.1,
}
_M2 = _COMMON | {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "model_type": "minimax_m2",
    "num_hidden_layers": 2,
    "attn_type_list": [1, 1],
    "num_local_experts": 8,
    "rms_norm_eps": 1e-6,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
}

MODELS = {
    "hybrid": _HYBRID,
    "hybrid-hf": _COMMON
    | {
        "architectures": ["MiniMaxForCausalLM"],
        "model_type": "minimax",
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"],
        "rms_norm_eps": 1e-5,
        "postnorm": True,
        "linear_attn_alpha_factor": 2.1,
        "linear_attn_beta_factor": 0.8,
        "full_attn_alpha_factor": 1.6,
        "full_attn_beta_factor": 1.3,
        "mlp_alpha_factor": 1.9,
        "mlp_beta_factor": 1.1,
    },
    "dense": _HYBRID | {"num_local_experts": 1, "num_experts_per_tok": 1},
    "m2": _M2,
    "m2-fp8": _M2
    | {
        "hidden_size": 256,
        "head_dim": 32,
        "rotary_dim": 16,
        "intermediate_size": 384,
        "num_local_experts": 4,
        "quantization_config": {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]},
    },
    "head128": _HYBRID
    | {
        "num_hidden_layers": 2,
        "attn_type_list": [0, 1],
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "head_dim": 128,
        "rotary_dim": 64,
    },
    **tiny_m3.MODELS,
}

FORMAT_1: dict = {
    "num_hidden_layers": 2,
    "attn_type_list": [0, 1],
    "hidden_size": 16,
    "num_attention_heads": 2,
    "head_dim": 8,
    "rotary_dim": 4,
    "intermediate_size": 8,
}
"""The overrides of "hybrid" that tests/data/format-1 was converted from. That folder is never to be rewritten."""

M1 = _HYBRID | {
    "vocab_size": 200064,
    "hidden_size": 6144,
    "num_hidden_layers": 80,
    "attn_type_list": ([0] * 7 + [1]) * 10,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rotary_dim": 64,
    "num_local_experts": 32,
    "intermediate_size": 9216,
}
"""The released size, for tests that need no weights."""


def write_checkpoint(
    folder: Path, name: str, *, edit: Callable[[dict[str, np.ndarray]], object] | None = None, **config_overrides
) -> Path:
    """Writes one of `MODELS` into `folder`, after `edit` has changed the tensors in place.

    The tensors follow the overrides, which `make_config` applies.
    """
    config = make_config(name, **config_overrides)
    tensors = make_tensors(config)
    if edit:
        edit(tensors)

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {"eos_token_id": STOP_TOKEN})
    _write_shards(folder, tensors)
    write_tokenizer(folder)
    return folder


def make_config(name: str, **overrides) -> dict:
    """An override of `num_hidden_layers` alone repeats the pattern of layers. M3's go into its `text_config`."""
    if name in tiny_m3.MODELS:
        return tiny_m3.with_overrides(MODELS[name], overrides)
    config = MODELS[name] | overrides
    for key in MODELS[name].keys() & {"attn_type_list", "layer_types"} - overrides.keys():
        config[key] = [config[key][layer % len(config[key])] for layer in range(config["num_hidden_layers"])]
    return config


def reference(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Tokens [150], and the float32 logits [150, 288] that transformers gives for them."""
    # The two spellings are one model, which `scripts/make_references.py` checks.
    with np.load(DATA / f"{name.removesuffix('-hf')}.npz") as values:
        return values["tokens"], values["logits"]


def make_tensors(config: dict) -> dict[str, np.ndarray]:
    """Random weights under the released names, scaled so that every sublayer moves the logits."""
    if "text_config" in config:
        return tiny_m3.make_tensors(config)
    random = np.random.RandomState(0)
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    block = (config.get("quantization_config") or {}).get("weight_block_size")
    tensors = {}

    def norm(name, size):
        tensors[f"{name}.weight"] = random.uniform(0.6, 1.4, size).astype(ml_dtypes.bfloat16)

    def matrix(name, rows, columns, dtype=ml_dtypes.bfloat16, gain=1.0):
        tensors[f"{name}.weight"] = (random.randn(rows, columns) * gain / columns**0.5).astype(dtype)

    def projection(name, rows, columns):
        if not block:
            return matrix(name, rows, columns)
        tensors[f"{name}.weight"] = (random.randn(rows, columns) * 64).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        scales = random.uniform(0.5, 1.5, (-(-rows // block[0]), -(-columns // block[1])))
        tensors[f"{name}.weight_scale_inv"] = (scales / 64 / columns**0.5).astype(np.float32)

    matrix("model.embed_tokens", config["vocab_size"], hidden, gain=hidden**0.5)
    for index, kind in enumerate(config.get("attn_type_list") or config["layer_types"]):
        layer = f"model.layers.{index}"
        attention, moe = f"{layer}.self_attn", f"{layer}.block_sparse_moe"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        if kind in (0, "linear_attention"):
            projection(f"{attention}.qkv_proj", 3 * queries, hidden)
            projection(f"{attention}.output_gate", queries, hidden)
            projection(f"{attention}.out_proj", hidden, queries)
            norm(f"{attention}.norm", queries)
        else:
            projection(f"{attention}.q_proj", queries, hidden)
            projection(f"{attention}.k_proj", keys, hidden)
            projection(f"{attention}.v_proj", keys, hidden)
            projection(f"{attention}.o_proj", hidden, queries)
            if config.get("use_qk_norm"):
                norm(f"{attention}.q_norm", queries)
                norm(f"{attention}.k_norm", keys)
        matrix(f"{moe}.gate", experts, hidden, np.float32, gain=2.0)
        if config.get("use_routing_bias"):
            # Near 8, as in the releases, where bfloat16 would keep too few digits of the differences.
            tensors[f"{moe}.e_score_correction_bias"] = random.uniform(8.0, 8.2, experts).astype(np.float32)
        for expert in range(experts):
            projection(f"{moe}.experts.{expert}.w1", width, hidden)
            projection(f"{moe}.experts.{expert}.w2", hidden, width)
            projection(f"{moe}.experts.{expert}.w3", width, hidden)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        matrix("lm_head", config["vocab_size"], hidden)
    return tensors


def write_tokenizer(folder: Path) -> None:
    # Byte-level tokenizers spell a printable byte as itself and the others as code points from 256 up.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) >= 256))
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL_TOKENS[0]}
    _write_json(folder / "tokenizer_config.json", settings)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def _write_shards(folder: Path, tensors: dict[str, np.ndarray]) -> None:
    """As in the releases, each layer is scattered over the shards, and the index misstates their number and size."""
    weight_map = {name: f"model-{place % 3:05}-of-00004.safetensors" for place, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        contents = {name: np.asarray(tensors[name], order="C") for name in tensors if weight_map[name] == shard}
        safetensors.numpy.save_file(contents, folder / shard, metadata={"format": "pt"})
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": 1}, "weight_map": weight_map})


def _write_json(path: Path, value: dict) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
