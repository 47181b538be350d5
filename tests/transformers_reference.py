"""transformers in float32 as the reference, mended where it departs from MiniMax's own code. Needs torch."""

import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.models.minimax import modeling_minimax
from transformers.models.minimax_m2 import modeling_minimax_m2

# It would report the decay buffers as missing on every load. `_build` checks the report itself.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_VISION = ("model.vision_tower.", "model.multi_modal_projector.")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_RESIDUAL_KEYS = {"linear_attention": "linear_attn", "full_attention": "full_attn", "mlp": "mlp"}


def load_model(folder: Path) -> transformers.PreTrainedModel:
    """A float32 model with the dequantised weights of a Text-01, M1, M2 or M3 folder."""
    folder = Path(folder)
    raw = json.loads((folder / "config.json").read_bytes())
    weights = _read_weights(folder, raw.pop("quantization_config", None))
    del raw["model_type"]
    if "text_config" in raw:
        return _m3(raw, weights).eval()
    return (_m2 if raw["architectures"] == ["MiniMaxM2ForCausalLM"] else _hybrid)(raw, weights).eval()


def logits(folder: Path, tokens) -> np.ndarray:
    """Float32 logits [T, vocab] of one unpadded sequence."""
    with torch.no_grad():
        return load_model(folder)(torch.tensor(np.asarray(tokens, np.int64))[None], use_cache=False).logits[0].numpy()


def _read_weights(folder, quantization):
    weights = {}
    for shard in folder.glob("*.safetensors"):
        weights |= {name: tensor.float() for name, tensor in safetensors.torch.load_file(shard).items()}
    for name in [name for name in weights if name.endswith("_scale_inv")]:
        rows, columns = quantization["weight_block_size"]
        scales = weights.pop(name).repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        if quantization["quant_method"] == "mxfp8":
            scales = torch.exp2(scales - 127)
        weight = weights[name.removesuffix("_scale_inv")]
        weight *= scales[: weight.shape[0], : weight.shape[1]]
    for matrix in [name.removesuffix(".weight_packed") for name in weights if name.endswith(".weight_packed")]:
        packed = weights.pop(f"{matrix}.weight_packed").long()
        values = _E2M1[torch.stack([packed % 16, packed // 16], dim=-1).flatten(1)]
        scales = weights.pop(f"{matrix}.weight_scale").repeat_interleave(16, 1)
        weights[f"{matrix}.weight"] = values * scales / weights.pop(f"{matrix}.weight_global_scale")
        weights.pop(f"{matrix}.input_global_scale", None)
    return weights


def _build(model_class, config, weights, may_lack):
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["unexpected_keys"], report
    assert all(name.endswith(may_lack) or name.startswith(_VISION) for name in report["missing_keys"]), report
    return model


def _m3(raw, weights):
    text = raw["text_config"]
    sparse = text.get("sparse_attention_config", {})
    assert not sparse.get("sparse_init_block"), "transformers forces no blocks at the start"
    # transformers ignores rotary_dim.
    text.setdefault("partial_rotary_factor", text["rotary_dim"] / text["head_dim"])
    weights = {name: tensor for name, tensor in weights.items() if name.startswith("language_model.")}
    config = transformers.MiniMaxM3VLConfig(**raw)
    return _build(transformers.MiniMaxM3SparseForConditionalGeneration, config, weights, ())


def _m2(raw, weights):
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


def _hybrid(raw, weights):
    assert raw.get("postnorm", True), "transformers has no pre-norm hybrid block"
    if "attn_type_list" in raw:
        raw["layer_types"] = ["full_attention" if kind else "linear_attention" for kind in raw["attn_type_list"]]
        for theirs, ours in _RESIDUAL_KEYS.items():
            for factor in ("alpha", "beta"):
                raw[f"{ours}_{factor}_factor"] = raw.get(f"layernorm_{theirs}_{factor}", 1.0)
    config = transformers.MiniMaxConfig(**raw)
    model = _build(transformers.MiniMaxForCausalLM, config, weights, ("slope_rate", "_decay"))

    # transformers ignores rotary_dim. M2's function rotates only as many channels as there are frequencies for.
    rotary_dim = raw.get("rotary_dim", config.head_dim)
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
    model.model.rotary_emb.inv_freq = 1.0 / config.rope_parameters["rope_theta"] ** exponents
    modeling_minimax.apply_rotary_pos_emb = modeling_minimax_m2.apply_rotary_pos_emb

    for index, layer in enumerate(model.model.layers):
        if config.layer_types[index] == "linear_attention":
            depth = 1 - index / max(config.num_hidden_layers - 1, 1) + 1e-5
            mixer = layer.self_attn
            mixer.slope_rate = torch.tensor(_alibi_slopes(config.num_attention_heads))[:, None, None] * depth
            mixer.query_decay, mixer.key_decay, mixer.diagonal_decay = mixer.decay_factors(mixer.slope_rate)
    return model


def _alibi_slopes(heads):
    """MiniMax's slopes, which differ from transformers' unless `heads` is a power of two."""
    lower = 2 ** (heads.bit_length() - 1)
    slopes = [2 ** (-8 * (head + 1) / lower) for head in range(lower)]
    return slopes if lower == heads else slopes + _alibi_slopes(2 * lower)[::2][: heads - lower]
