"""The settings that only M3 has, in the released spelling and in the one that transformers saves."""

from dataclasses import replace

from convert.config.json_object import JsonObject, agreed, read_schedule
from convert.config.model import ClampedSwiGLU, Mixer, ModelConfig, SparseConfig
from convert.errors import CheckpointError

_SPARSE = "sparse_attention_config"
_PAGE_TOKENS = 128

# The released keys of `sparse_attention_config`, and the flat ones that transformers turns them into.
_FLAT_KEYS = {
    "sparse_index_dim": "index_head_dim",
    "sparse_num_index_heads": "index_n_heads",
    "sparse_block_size": "index_block_size",
    "sparse_topk_blocks": "index_topk_blocks",
    "sparse_local_block": "index_local_blocks",
}
_SPARSE_KEYS = {
    *_FLAT_KEYS,
    "use_sparse_attention",
    "sparse_attention_freq",
    "sparse_disable_index_value",
    "sparse_score_type",
    "sparse_init_block",
}
_RELEASED_MIXERS: dict[int, Mixer] = {0: "softmax", 1: "sparse"}
_SAVED_MIXERS: dict[str, Mixer] = {
    "full_attention": "softmax",
    "indexed_attention": "sparse",
    "minimax_m3_sparse": "sparse",
}


def m3_mixers(text: JsonObject) -> tuple[Mixer, ...]:
    num_layers = text.integer("num_hidden_layers")
    spellings = read_schedule(text.section(_SPARSE), "sparse_attention_freq", _RELEASED_MIXERS, num_layers)
    spellings |= read_schedule(text, "layer_types", _SAVED_MIXERS, num_layers)
    if not spellings:
        raise _neither(f"{_SPARSE}.sparse_attention_freq", "layer_types")
    return agreed(spellings)


def with_m3_settings(config: ModelConfig, text: JsonObject) -> ModelConfig:
    """Completes a config that holds what M3 has in common with M2."""
    dense_layers = _dense_layers(text, config.num_layers)
    has_shared_expert = text.get("n_shared_experts", 1) == 1
    return replace(
        config,
        name_prefix="language_model.",
        qk_norm="head",
        norm_offset=1.0,
        sparse=_sparse(text, config),
        clamped_swiglu=ClampedSwiGLU(text.positive("swiglu_alpha"), text.positive("swiglu_limit")),
        dense_layers=dense_layers,
        dense_width=text.integer("dense_intermediate_size") if dense_layers else 0,
        shared_width=text.integer("shared_intermediate_size", minimum=0) if has_shared_expert else 0,
        routed_scale=text.positive("routed_scaling_factor"),
    )


def _dense_layers(text: JsonObject, num_layers: int) -> tuple[int, ...]:
    spellings = read_schedule(text, "moe_layer_freq", {0: True, 1: False}, num_layers)
    spellings |= read_schedule(text, "mlp_layer_types", {"dense": True, "sparse": False}, num_layers)
    if not spellings:
        raise _neither("moe_layer_freq", "mlp_layer_types")
    return tuple(layer for layer, is_dense in enumerate(agreed(spellings)) if is_dense)


def _sparse(text: JsonObject, config: ModelConfig) -> SparseConfig | None:
    if "sparse" not in config.mixers:
        return None
    _refuse_variants(text, config.mixers)

    def size(key: str) -> tuple[int, str]:
        """A number in either spelling, and where the config gives it."""
        places = [(text.section(_SPARSE), key), (text, _FLAT_KEYS[key])]
        spellings = {settings.describe(name): settings.integer(name) for settings, name in places if name in settings}
        if not spellings:
            raise _neither(f"{_SPARSE}.{key}", _FLAT_KEYS[key])
        return agreed(spellings), next(iter(spellings))

    heads, cause = size("sparse_num_index_heads")
    if heads != config.num_kv_heads:
        raise _unsupported(cause, f"equals num_key_value_heads ({config.num_kv_heads})")
    index_dim, cause = size("sparse_index_dim")
    if index_dim < config.rotary_dim:
        raise _unsupported(cause, f"is at least rotary_dim ({config.rotary_dim})")
    block_size, cause = size("sparse_block_size")
    if _PAGE_TOKENS % block_size:
        raise _unsupported(cause, f"divides {_PAGE_TOKENS}, the tokens in a page of the cache")
    init_blocks = text.section(_SPARSE).integer("sparse_init_block", 0, minimum=0)
    local_blocks, _ = size("sparse_local_block")
    top_blocks, cause = size("sparse_topk_blocks")
    if top_blocks < init_blocks + local_blocks:
        raise _unsupported(cause, f"covers sparse_init_block and sparse_local_block ({init_blocks} + {local_blocks})")
    return SparseConfig(
        index_dim=index_dim,
        block_size=block_size,
        top_blocks=top_blocks,
        init_blocks=init_blocks,
        local_blocks=local_blocks,
    )


def _refuse_variants(text: JsonObject, mixers: tuple[Mixer, ...]) -> None:
    section = text.section(_SPARSE)
    section.only("use_sparse_attention", True)
    section.only("sparse_score_type", "max")
    # Each release has brought new switches, such as sparse_enable_*, so one that is not known here must be off.
    for key in section:
        if key not in _SPARSE_KEYS:
            section.only(key, False)
    for key in text:
        if key.startswith("sparse_") and key != _SPARSE:
            text.only(key, False)

    key = "sparse_disable_index_value"
    for cause, has_values in read_schedule(section, key, {0: True, 1: False}, len(mixers)).items():
        if ("sparse", True) in zip(mixers, has_values, strict=True):
            raise _unsupported(cause, "is 1 on every sparse layer")


def _unsupported(cause: str, requirement: str) -> CheckpointError:
    return CheckpointError(f"{cause}, which is not supported. Use a checkpoint in which it {requirement}.")


def _neither(released: str, saved: str) -> CheckpointError:
    return CheckpointError(f"config.json has neither {released} nor {saved} in text_config. Restore the original file.")
