"""The weights that a config implies, under their stored names, as they would be with no quantization."""

from convert.config.model import Mixer, ModelConfig

Shapes = dict[str, tuple[int, ...]]


def weight_shapes(config: ModelConfig, *, with_head: bool) -> Shapes:
    hidden = config.hidden_size
    norms: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}

    shapes: Shapes = {"embed_tokens.weight": (config.vocab_size, hidden)}
    for layer, mixer in enumerate(config.mixers):
        attention = _lightning(config) if mixer == "lightning" else _attention(config, mixer)
        if layer in config.dense_layers:
            mlp = _within("mlp", _mlp(hidden, config.dense_width))
        else:
            mlp = _within("block_sparse_moe", _moe(config))
        shapes |= _within(f"layers.{layer}", _within("self_attn", attention) | norms | mlp)
    shapes["norm.weight"] = (hidden,)
    if with_head:
        shapes["lm_head.weight"] = (config.vocab_size, hidden)
    return shapes


def _lightning(config: ModelConfig) -> Shapes:
    hidden, width = config.hidden_size, config.num_heads * config.head_dim
    return {
        "qkv_proj.weight": (3 * width, hidden),
        "output_gate.weight": (width, hidden),
        "norm.weight": (width,),
        "out_proj.weight": (hidden, width),
    }


def _attention(config: ModelConfig, mixer: Mixer) -> Shapes:
    hidden = config.hidden_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    shapes: Shapes = {
        "q_proj.weight": (queries, hidden),
        "k_proj.weight": (keys, hidden),
        "v_proj.weight": (keys, hidden),
        "o_proj.weight": (hidden, queries),
    }
    if config.qk_norm == "projection":
        shapes |= {"q_norm.weight": (queries,), "k_norm.weight": (keys,)}
    elif config.qk_norm == "head":
        shapes |= {"q_norm.weight": (config.head_dim,), "k_norm.weight": (config.head_dim,)}
    if mixer == "sparse":
        assert config.sparse is not None
        width = config.sparse.index_dim
        shapes |= {
            "index_q_proj.weight": (config.num_kv_heads * width, hidden),
            "index_k_proj.weight": (width, hidden),
            "index_q_norm.weight": (width,),
            "index_k_norm.weight": (width,),
        }
    return shapes


def _moe(config: ModelConfig) -> Shapes:
    hidden, experts, width = config.hidden_size, config.num_experts, config.expert_width
    shapes: Shapes = {
        "gate.weight": (experts, hidden),
        "experts.w1.weight": (experts, width, hidden),
        "experts.w2.weight": (experts, hidden, width),
        "experts.w3.weight": (experts, width, hidden),
    }
    if config.router_bias:
        shapes["e_score_correction_bias"] = (experts,)
    if config.shared_width:
        shapes |= _within("shared_experts", _mlp(hidden, config.shared_width))
    return shapes


def _mlp(hidden: int, width: int) -> Shapes:
    return {"gate_proj.weight": (width, hidden), "up_proj.weight": (width, hidden), "down_proj.weight": (hidden, width)}


def _within(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}
