"""M3's `vision_config`, in the released spelling and in the one that transformers saves."""

from convert.config.json_object import JsonObject
from convert.config.model import ModelConfig, VisionConfig

_Fixed = dict[str, tuple[object, ...]]
_PATCHES: _Fixed = {
    "spatial_merge_size": (2,),
    "temporal_patch_size": (2,),
    "image_token_compression_method": ("patch_merge",),
}
_TOWER: _Fixed = _PATCHES | {
    "patch_size": (14,),
    "num_channels": (3,),
    "hidden_act": ("gelu",),
    "position_embedding_type": ("rope",),
    "rope_mode": ("3d",),
    "head_dim": (),
}
_PROJECTOR: _Fixed = {
    "projector_hidden_act": ("gelu",),
    "multimodal_projector_bias": (True,),
    "vision_feature_layer": (-1,),
    "vision_feature_select_strategy": ("full",),
}


def parse_vision(outer: JsonObject, config: ModelConfig) -> VisionConfig:
    outer.require("vision_config")
    tower, compression = outer.section("vision_config"), "img_token_compression_config"
    sections = (outer, _PROJECTOR), (tower, _TOWER), *((each.section(compression), _PATCHES) for each in (outer, tower))
    for section, fixed in sections:
        for key, supported in fixed.items():
            section.only(key, *supported)
    (rope := tower.section("rope_parameters")).only("rope_type", "axial", "default")
    hidden_size, num_heads = tower.integer("hidden_size"), tower.integer("num_attention_heads")
    if hidden_size % num_heads:
        raise tower.invalid("num_attention_heads", f"must divide hidden_size ({hidden_size})")

    def token(kind: str, default: int) -> int:
        return outer.integer(f"{kind}_token_index", outer.get(f"{kind}_token_id", default), minimum=0)

    return VisionConfig(
        hidden_size=hidden_size,
        num_layers=tower.integer("num_hidden_layers"),
        num_heads=num_heads,
        mlp_width=tower.integer("intermediate_size"),
        projector_width=outer.integer("projector_hidden_size", config.hidden_size),
        norm_eps=tower.positive("layer_norm_eps", 1e-5),
        rope_theta=(rope if "rope_theta" in rope else tower).positive("rope_theta", 10000.0),
        segment_pairs=tower.integer("vision_segment_max_frames", 4),
        image_token=token("image", 200025),
        video_token=token("video", 200026),
        resize_rule="m3.1" if _is_m3_1(outer) else "m3",
    )


def _is_m3_1(outer: JsonObject) -> bool:
    """No setting names the generation, but only M3.1's config has these."""
    switches = outer.section("text_config").section("sparse_attention_config")
    return any(key.startswith("sparse_enable_") for key in switches) or "moe_quant_algo" in outer.section(
        "quantization_config"
    )
