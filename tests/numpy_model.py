"""The models' equations in float64, a token at a time, sharing no code with the package.

It is the reference for checkpoints that a test edits. `test_parity.py` ties it to transformers.
"""

import json

import numpy as np

from tests import tiny


def read(folder, edit=None):
    """The config and the dequantized weights that `tiny.write_checkpoint` wrote."""
    config = json.loads((folder / "config.json").read_text())
    tensors = tiny.make_tensors(config)
    if edit:
        edit(tensors)
    weights = {name.removeprefix("language_model."): tensor.astype(np.float64) for name, tensor in tensors.items()}
    if "text_config" in config:
        assert "quantization_config" not in config, "only transformers is a reference for M3's weight formats"
        config = config["text_config"] | {"attn_type_list": [1] * config["text_config"]["num_hidden_layers"]}
        weights |= {name: 1 + weight for name, weight in weights.items() if name.endswith("norm.weight")}
    for name in [name for name in weights if name.endswith("_scale_inv")]:
        weight = weights[name.removesuffix("_scale_inv")]
        weight *= np.kron(weights.pop(name), np.ones((128, 128)))[: weight.shape[0], : weight.shape[1]]
    return config, weights


def logits(config, weights, tokens, residuals=None):
    """`residuals` is a list that gains the embedding, and then each layer's output."""
    x = weights["model.embed_tokens.weight"][tokens]
    (residuals := [] if residuals is None else residuals).append(x)
    for index, kind in enumerate(config["attn_type_list"]):
        prefix = f"model.layers.{index}."
        w = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        for norm, name in [("input", "full_attention" if kind else "linear_attention"), ("post_attention", "mlp")]:
            h = _norm(x, w[f"{norm}_layernorm.weight"], config["rms_norm_eps"])
            y = (
                _moe(config, w, h)
                if name == "mlp"
                else _softmax(config, w, h)
                if kind
                else _lightning(config, w, h, index)
            )
            alpha, beta = (config.get(f"layernorm_{name}_{factor}", 1) for factor in ("alpha", "beta"))
            x = alpha * (h if config.get("postnorm") else x) + beta * y
        residuals.append(x)
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    return _norm(x, weights["model.norm.weight"], config["rms_norm_eps"]) @ head.T


def _norm(x, weight, eps):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def _slopes(heads):
    if heads & (heads - 1) == 0:
        return [2 ** (-8 * (head + 1) / heads) for head in range(heads)]
    lower = 2 ** int(np.log2(heads))
    return _slopes(lower) + _slopes(2 * lower)[0::2][: heads - lower]


def _lightning(config, w, h, layer):
    heads, dim = config["num_attention_heads"], config["head_dim"]
    decay = np.exp(-np.array(_slopes(heads)) * (1 - layer / (config["num_hidden_layers"] - 1) + 1e-5))
    qkv = h @ w["self_attn.qkv_proj.weight"].T
    state, out = np.zeros((heads, dim, dim)), []
    for q, k, v in (qkv * _sigmoid(qkv)).reshape(-1, heads, 3, dim).swapaxes(1, 2):
        state = decay[:, None, None] * state + k[:, :, None] * v[:, None, :]
        out.append(np.einsum("hd,hde->he", q, state).ravel())
    gate = _sigmoid(h @ w["self_attn.output_gate.weight"].T)
    return (gate * _norm(np.array(out), w["self_attn.norm.weight"], 1e-6)) @ w["self_attn.out_proj.weight"].T


def _softmax(config, w, h):
    heads, dim, half = config["num_attention_heads"], config["head_dim"], config["rotary_dim"] // 2

    def project(name):
        x = h @ w[f"self_attn.{name}_proj.weight"].T
        if (weight := w.get(f"self_attn.{name}_norm.weight")) is not None:
            x = _norm(x.reshape(len(h), -1, len(weight)), weight, config["rms_norm_eps"])
        x = x.reshape(len(h), -1, dim)
        if name != "v":
            turn = np.exp(1j * np.arange(len(h))[:, None, None] * config["rope_theta"] ** (-np.arange(half) / half))
            turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
            x = np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)
        return x.repeat(heads // x.shape[1], 1)

    q, k, v = map(project, "qkv")
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(dim)))
    if "self_attn.index_q_proj.weight" in w:
        scores = np.einsum("qhd,khd->hqk", project("index_q"), project("index_k"))
        for head, query in np.ndindex(heads, len(h)):
            weights[head, query, : query + 1] *= _chosen(
                config["sparse_attention_config"], scores[head, query, : query + 1]
            )
    out = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
    return out.reshape(len(h), -1) @ w["self_attn.o_proj.weight"].T


def _chosen(sparse, scores):
    """Which of its positions so far a query sees, given their index scores."""
    block = np.arange(len(scores)) // sparse["sparse_block_size"]
    best = np.array([scores[block == each].max() for each in range(block[-1] + 1)])
    best[: sparse["sparse_init_block"]] = best[-sparse["sparse_local_block"] :] = np.inf
    return np.isin(block, np.argsort(-best)[: sparse["sparse_topk_blocks"]])


def _mlp(config, w, x, prefix, names=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = (w[f"{prefix}.{name}.weight"] for name in names)
    g, u = x @ gate.T, x @ up.T
    if limit := config.get("swiglu_limit"):
        g, u = np.minimum(g, limit), np.clip(u, -limit, limit) + 1
    return (u * g * _sigmoid(config.get("swiglu_alpha", 1) * g)) @ down.T


def _moe(config, w, h):
    if "mlp.up_proj.weight" in w:
        return _mlp(config, w, h, "mlp")
    out = _mlp(config, w, h, "block_sparse_moe.shared_experts") if config.get("n_shared_experts") else np.zeros_like(h)
    for token, x in enumerate(h):
        scores = w["block_sparse_moe.gate.weight"] @ x
        scores = _sigmoid(scores) if config.get("scoring_func") == "sigmoid" else np.exp(scores)
        ranked = np.argsort(-scores - w.get("block_sparse_moe.e_score_correction_bias", 0))
        chosen = ranked[: config["num_experts_per_tok"]]
        for expert in chosen:
            share = config.get("routed_scaling_factor", 1) * scores[expert] / scores[chosen].sum()
            out[token] += share * _mlp(config, w, x, f"block_sparse_moe.experts.{expert}", ("w1", "w3", "w2"))
    return out
