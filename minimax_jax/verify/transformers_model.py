"""transformers in float32 as the outside reference, mended where it departs from MiniMax's own code. Needs torch.

It reads `config.json` and dequantizes the weights by itself, so that it shares no mistake with the model.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
import transformers
from jaxtyping import ArrayLike, Float32, Int
from transformers.models.minimax import modeling_minimax
from transformers.models.minimax_m2 import modeling_minimax_m2

from convert import CheckpointError, open_checkpoint
from convert.hf.shards import read_weight_map
from convert.orbax.reading import is_orbax
from convert.tensors.names import is_stacked, released_names
from minimax_jax.verify.checks.slopes import exact_slopes
from minimax_jax.verify.dequantizing import Tensors, dequantize, read_settings
from minimax_jax.verify.recording import Positions
from minimax_jax.verify.trace import Trace
from minimax_jax.verify.variants import read_whole

# It would report the decay buffers as missing on every load. `_build` checks the report itself.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VERSION = transformers.__version__

Raw = dict[str, Any]
Weights = dict[str, torch.Tensor]

_VISION = ("model.vision_tower.", "model.multi_modal_projector.")
_TEXT_TENSOR = re.compile(r"(language_model\.)?(lm_head|(model\.)?(embed_tokens|norm|layers\.(?P<layer>\d+)))\.")
_RESIDUAL_KEYS = {"linear_attention": "linear_attn", "full_attention": "full_attn", "mlp": "mlp"}


def load_model(folder: Path, layers: int | None = None) -> Any:
    """A float32 model with the dequantized weights of a Hugging Face or Orbax folder, or of its first `layers`."""
    raw = json.loads((folder / "config.json").read_bytes())
    raw.pop("model_type", None)
    text = raw.get("text_config", raw)
    depth = text["num_hidden_layers"]
    _keep_first(text, layers := layers or depth, depth)

    def wanted(name: str) -> bool:
        match = _TEXT_TENSOR.match(name)
        return match is not None and int(match["layer"] or 0) < layers

    inner, outer = (section.pop("quantization_config", None) for section in (text, raw))
    read, settings = _read_orbax if is_orbax(folder) else _read_safetensors, read_settings(folder, outer or inner)
    weights = {name: torch.from_numpy(each) for name, each in dequantize(read(folder, wanted), settings).items()}
    for module in [name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")]:
        weights[f"{module}.weight"] += weights.pop(f"{module}.lora_b") @ weights.pop(f"{module}.lora_a")
    if "text_config" in raw:
        return _m3(raw, weights).eval()
    if raw["architectures"] == ["MiniMaxM2ForCausalLM"] or raw.get("scoring_func") == "sigmoid":
        return _m2(raw, weights).eval()
    return _hybrid(raw, weights, depth).eval()


def logits(folder: Path, tokens: Int[ArrayLike, " tokens"]) -> Float32[np.ndarray, "tokens vocab"]:
    """The logits of one unpadded sequence."""
    return trace(load_model(folder), tokens, np.arange(np.size(tokens))).logits


def trace(model: Any, tokens: Int[ArrayLike, " tokens"], positions: Positions) -> Trace:
    decoder, rows = model.get_decoder(), torch.tensor(positions, dtype=torch.long)
    seen: list[np.ndarray] = []
    hooks = [
        module.register_forward_hook(lambda _module, _inputs, output: seen.append(output[0, rows].numpy()))
        for module in (*decoder.layers, decoder.norm)
    ]
    with torch.no_grad():
        output = model(torch.tensor(np.asarray(tokens, np.int64))[None], use_cache=False, logits_to_keep=rows)
    for hook in hooks:
        hook.remove()
    return Trace(output.logits[0].numpy(), hidden=seen[-1], layers=np.stack(seen[:-1], axis=1))


def _keep_first(text: Raw, layers: int, depth: int) -> None:
    text["num_hidden_layers"] = layers
    for section in (text, text.get("sparse_attention_config") or {}):
        for key, value in section.items():
            if isinstance(value, list) and len(value) == depth and key != "architectures":
                section[key] = value[:layers]


def _read_safetensors(folder: Path, wanted: Callable[[str], bool]) -> Tensors:
    weights: Tensors = {}
    index = read_weight_map(folder)
    for shard in set(index.values()) if index else {"model.safetensors"}:
        with safetensors.safe_open(folder / shard, "pt") as file:
            names = [name for name in index if index[name] == shard] if index else file.keys()
            for name in filter(wanted, names):
                tensor = file.get_tensor(name)
                weights[name] = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return weights


def _read_orbax(folder: Path, wanted: Callable[[str], bool]) -> Tensors:
    weights: Tensors = {}
    checkpoint = open_checkpoint(folder)
    for name in filter(wanted, checkpoint.tensors):
        values = read_whole(checkpoint, name)
        values = values if values.dtype.kind in "iu" else values.astype(np.float32)
        weights |= dict(
            zip(released_names(checkpoint.config, name), values if is_stacked(name) else [values], strict=True)
        )
    return weights


def _build(model_class: Any, config: Any, weights: Weights, may_lack: tuple[str, ...]) -> Any:
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    missing = [name for name in report["missing_keys"] if not name.endswith(may_lack) and not name.startswith(_VISION)]
    if unmatched := sorted([*missing, *report["unexpected_keys"]]):
        raise CheckpointError(
            f"transformers {VERSION} and this checkpoint disagree about the tensor {unmatched[0]}. "
            "Install transformers 5.27.1, whose faults are known and mended."
        )
    return model


def _m3(raw: Raw, weights: Weights) -> Any:
    text = raw["text_config"]
    # transformers ignores rotary_dim.
    head_dim = text.get("head_dim", 128)
    text.setdefault("partial_rotary_factor", _rotary_dim(text, head_dim) / head_dim)
    config = transformers.MiniMaxM3VLConfig(**raw)
    return _build(transformers.MiniMaxM3SparseForConditionalGeneration, config, weights, ())


def _m2(raw: Raw, weights: Weights) -> Any:
    # transformers ignores both of these switches.
    qk_norm, router_bias = raw.get("use_qk_norm", True), raw.get("use_routing_bias", True)
    may_lack = (() if qk_norm else ("q_norm.weight", "k_norm.weight")) + (() if router_bias else ("correction_bias",))
    model = _build(transformers.MiniMaxM2ForCausalLM, transformers.MiniMaxM2Config(**raw), weights, may_lack)
    for layer in model.model.layers:
        if not qk_norm:
            layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()
        if not router_bias:
            layer.mlp.e_score_correction_bias.zero_()
    return model


def _hybrid(raw: Raw, weights: Weights, depth: int) -> Any:
    if "attn_type_list" in raw:
        raw["layer_types"] = ["full_attention" if kind else "linear_attention" for kind in raw["attn_type_list"]]
    for theirs, ours in _RESIDUAL_KEYS.items():
        for factor in ("alpha", "beta"):
            raw.setdefault(f"{ours}_{factor}_factor", raw.get(f"layernorm_{theirs}_{factor}", 1.0))
    rotary_dim = _rotary_dim(raw, raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"])
    config: Any = transformers.MiniMaxConfig(**raw)
    model = _build(transformers.MiniMaxForCausalLM, config, weights, ("slope_rate", "_decay"))

    # transformers ignores rotary_dim. M2's function rotates only as many channels as there are frequencies for.
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
    model.model.rotary_emb.inv_freq = 1.0 / config.rope_parameters["rope_theta"] ** exponents
    modeling_minimax.apply_rotary_pos_emb = modeling_minimax_m2.apply_rotary_pos_emb

    # Its slopes are not MiniMax's unless the head count is a power of two, and know nothing of layers left out.
    slopes = exact_slopes(config.num_attention_heads, range(config.num_hidden_layers), depth)
    for index, layer in enumerate(model.model.layers):
        if config.layer_types[index] == "linear_attention":
            mixer = layer.self_attn
            mixer.slope_rate = torch.tensor(slopes[index], dtype=torch.float32)[:, None, None]
            mixer.query_decay, mixer.key_decay, mixer.diagonal_decay = mixer.decay_factors(mixer.slope_rate)
    return model


def _rotary_dim(raw: Raw, head_dim: int) -> int:
    spellings = raw | (raw.get("rope_parameters") or {})
    return spellings.get("rotary_dim") or round(head_dim * (spellings.get("partial_rotary_factor") or 1))
