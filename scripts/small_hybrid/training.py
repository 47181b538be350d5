"""From random weights to a trained model, through `finetune` and `export`."""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

from convert import export_checkpoint
from convert.config.dialects import parse_config
from convert.io.files import encode_json
from convert.io.staging import check_destination
from convert.orbax.writing import save_checkpoint
from convert.tensors.shapes import weight_shapes
from convert.tensors.weights import Overlay
from minimax_jax import finetune
from minimax_jax.cli.training import ProgressLines
from scripts.small_hybrid import text
from tests import tiny

RECIPE = {"full": True, "dtype": "float32", "load_balancing": 0.01, "tensor_parallel_size": 1}
# What writes each stage's text, the lines of it that make about one pass, and its own settings.
STAGES = [
    (text.drill, 16_000, {"steps": 2000, "batch_tokens": 512, "learning_rate": 1.5e-3, "warmup_steps": 50}),
    (text.chat, 30_000, {"steps": 2500, "batch_tokens": 1024, "learning_rate": 1.5e-3}),
]
LAYERS = 8

CONFIG = {
    "architectures": ["MiniMaxM1ForCausalLM"],
    "model_type": "minimax_m1",
    "vocab_size": 264,
    "hidden_size": 96,
    "num_hidden_layers": LAYERS,
    "attn_type_list": [0] * (LAYERS - 1) + [1],
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "rotary_dim": 8,
    "rope_theta": 10000,
    "max_position_embeddings": 32768,
    "hidden_act": "silu",
    "intermediate_size": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "postnorm": True,
    "tie_word_embeddings": False,
    # DeepNorm's factor for this depth, as M1's is for its own.
    **{f"layernorm_{part}_alpha": (2 * LAYERS) ** 0.25 for part in ("linear_attention", "full_attention", "mlp")},
    **{f"layernorm_{part}_beta": 1 for part in ("linear_attention", "full_attention", "mlp")},
}


def train(destination: Path) -> None:
    check_destination(destination)
    with tempfile.TemporaryDirectory() as scratch:
        _write_blank(model := Path(scratch, "blank"))
        for write, lines, recipe in STAGES:
            data, texts = Path(scratch, "data.jsonl"), text.sample(write, lines, "training")
            data.write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
            output = Path(scratch, write.__name__)
            model = finetune(model, data, output, **RECIPE, **recipe, progress=ProgressLines()).path
        export_checkpoint(model, destination)


def _write_blank(folder: Path) -> None:
    """The mixers start strong, and with queries equal to keys, so that like tokens find each other from the start."""
    random, config = np.random.default_rng(0), parse_config(CONFIG)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        gain = 2 if name.endswith(("out_proj.weight", "o_proj.weight")) else 1 if "self_attn" in name else 0.5
        spread = 1 if name.startswith("embed") else gain / shape[-1] ** 0.5
        values = np.ones(shape) if len(shape) == 1 else random.normal(0, spread, shape)
        return values.astype(np.float32 if name.endswith(".gate.weight") else ml_dtypes.bfloat16)

    weights = {name: draw(name, shape) for name, shape in weight_shapes(config, with_head=True).items()}
    head = config.head_dim, config.hidden_size
    for name, values in weights.items():
        if name.endswith("qkv_proj.weight"):
            parts = values.reshape(config.num_heads, 3, *head)
            parts[:, 1] = parts[:, 0]
        elif name.endswith("q_proj.weight"):
            keys = weights[name.replace("q_proj", "k_proj")].reshape(-1, 1, *head)
            values.reshape(len(keys), -1, *head)[:] = keys
    settings = {"config.json": CONFIG, "generation_config.json": {"eos_token_id": tiny.STOP_TOKEN}}
    save_checkpoint(folder, Overlay(weights), {file: encode_json(value) for file, value in settings.items()})
    tiny.write_tokenizer(folder)
