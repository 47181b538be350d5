"""Tiny community builds, packed here from each format's description, with the exact values of their weights."""

import json
import re

import ml_dtypes
import numpy as np

from tests import tiny

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SIZES = {"intermediate_size": 64, "num_local_experts": 4}


def pack(codes, order=range(8)):
    """Along the last axis."""
    eights = codes.astype(np.uint32).reshape(len(codes), -1, 8)
    return sum(eights[..., source] << 4 * place for place, source in enumerate(order)).view(np.int32)


def integers(random, shape, group, dtype, symmetric=False, act_order=False):
    rows, columns = shape
    g_idx = np.arange(columns, dtype=np.int32) // (group or columns)
    groups = (rows, g_idx[-1] + 1)
    g_idx = random.permutation(g_idx) if act_order else g_idx
    codes, zeros = random.randint(0, 16, shape), np.full(groups, 8) if symmetric else random.randint(0, 16, groups)
    scales = (random.uniform(0.5, 1.5, groups) / 6 / columns**0.5).astype(dtype)
    return codes, zeros, scales, g_idx, (codes - zeros[:, g_idx]) * np.float64(scales)[:, g_idx]


def awq(random, shape):
    codes, zeros, scales, _, exact = integers(random, shape, 32, np.float16)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": pack(codes.T, order), "qzeros": pack(zeros.T, order), "scales": scales.T}, exact


def gptq(group=32, offset=1, with_g_idx=True, **options):
    def make(random, shape):
        codes, zeros, scales, g_idx, exact = integers(random, shape, group, np.float16, **options)
        parts = {"qweight": pack(codes).T, "qzeros": pack((zeros.T - offset) % 16), "scales": scales.T}
        return parts | {"g_idx": g_idx} if with_g_idx else parts, exact

    return make


def pack_quantized(group=32, **options):
    def make(random, shape):
        codes, zeros, scales, g_idx, exact = integers(random, shape, group, BF16, **options)
        parts = {"weight_packed": pack(codes), "weight_scale": scales, "weight_shape": np.int64(shape)}
        parts |= {} if options.get("symmetric") else {"weight_zero_point": pack(zeros.T).T}
        return parts | {"weight_g_idx": g_idx} if options.get("act_order") else parts, exact

    return make


def fp4(values, global_scale=None):
    def make(random, shape):
        (rows, columns), codes = shape, random.randint(0, 16, shape)
        parts, size = {values: np.uint8(codes[:, ::2] + 16 * codes[:, 1::2])}, 1 / 3 / columns**0.5
        if global_scale is None:
            exponents = round(np.log2(size)) + random.randint(-1, 2, (rows, columns // 32))
            return parts | {"weight_scale": np.uint8(127 + exponents)}, E2M1[codes] * 2.0 ** exponents.repeat(32, 1)
        # Global scales lie far apart, so that one in another's place shows.
        level = 10 ** random.uniform(-1, 2)
        scales, factor = (level * random.uniform(0.5, 1.5, (rows, columns // 16))).astype(E4M3), size / level
        parts |= {"weight_scale": scales}
        if global_scale == "weight_scale_2":
            parts |= {global_scale: np.float32(factor), "input_scale": np.float32(0.3)}
        else:
            parts |= {global_scale: np.float32([1 / factor]), "input_global_scale": np.float32([3])}
        return parts, E2M1[codes] * np.float64(scales).repeat(16, 1) * factor

    return make


def fp8(block, stored=lambda scales: scales, name="weight_scale"):
    """A side of 0 is the whole matrix's."""

    def make(random, shape):
        height, width = (side or size for side, size in zip(block, shape, strict=True))
        values = (random.randn(*shape) * 64).clip(-448, 448).astype(E4M3)
        scales = random.uniform(0.5, 1.5, (-(-shape[0] // height), -(-shape[1] // width))) / 64 / shape[1] ** 0.5
        scales = scales.astype(ml_dtypes.float8_e8m0fnu if block == (1, 32) else BF16)
        exact = np.float64(values) * np.float64(scales).repeat(height, 0).repeat(width, 1)[: shape[0], : shape[1]]
        return {"weight": values, name: stored(scales.view(np.uint8) if block == (1, 32) else scales)}, exact

    return make


def compressed(*groups, format="mixed-precision", **settings):
    listed = {f"group_{at}": {"targets": [target], "weights": weights} for at, (target, weights) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": listed, **settings}


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
FLOAT8, FLOAT4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "scale_format": "e8m0"}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": MXFP4}, "export": {"pack_method": "reorder"}}
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}
MODELOPT = fp4("weight", "weight_scale_2")

# The model; its quantization_config, or a file's name and contents; and a packing for each pattern of names.
BUILDS = {
    "awq": ("m2", {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, {"": awq}),
    "gptq": ("hybrid", GPTQ, {"": gptq()}),
    "gptq-v2": ("m2", GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1}, {"": gptq(None, offset=0)}),
    "gptq-act-order": (
        "m2",
        ("quantize_config.json", {"bits": 4, "group_size": 32, "sym": False, "desc_act": True}),
        {"": gptq(act_order=True)},
    ),
    "gptq-symmetric": (
        "m2",
        GPTQ | {"sym": True, "dynamic": {r"-:.*\.o_proj": {}, r"+:.*\.w2": {"group_size": 16}}},
        {"o_proj": None, "w2": gptq(16, symmetric=True), "": gptq(offset=0, symmetric=True)},
    ),
    "auto-round": (
        "m3",
        GPTQ | {"quant_method": "auto-round", "sym": True, "extra_config": {".*index_.*": {"bits": 16}}},
        {"index_": None, "": gptq(with_g_idx=False, symmetric=True)},
    ),
    "int4": (
        "m3",
        compressed(("Linear", INT4 | {"symmetric": False}), format="pack-quantized", ignore=["re:.*index_"]),
        {"index_": None, "": pack_quantized()},
    ),
    "mixed-integers": (
        "m2",
        compressed(
            ("Linear", INT4),
            ("re:.*w2", INT4 | {"strategy": "channel"}),
            ("re:.*o_proj", INT4 | {"actorder": "group"}),
        ),
        {
            "w2": pack_quantized(None, symmetric=True),
            "o_proj": pack_quantized(symmetric=True, act_order=True),
            "": pack_quantized(symmetric=True),
        },
    ),
    "mixed-floats": (
        "m2",
        compressed(
            ("re:.*[qk]_proj", FLOAT8 | {"strategy": "channel"}),
            ("re:.*v_proj", FLOAT8 | {"strategy": "tensor"}),
            ("re:.*o_proj", FLOAT8 | {"strategy": "block", "block_structure": [48, 48]}),
            ("re:.*w2", FLOAT4 | {"strategy": "group", "group_size": 32}),
            ("Linear", FLOAT4 | {"strategy": "tensor_group", "group_size": 16}),
        ),
        {
            "[qk]_proj": fp8((1, 0)),
            "v_proj": fp8((0, 0), np.ravel),
            "o_proj": fp8((48, 48)),
            "w2": fp4("weight_packed"),
            "": fp4("weight_packed", "weight_global_scale"),
        },
    ),
    "modelopt": ("m2", ("hf_quant_config.json", {"quantization": NVFP4}), {"": MODELOPT}),
    "modelopt-mixed": (
        "m3",
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"*.mlp.experts.*": NVFP4, "*_proj": {"quant_algo": "MXFP8"}},
        },
        {r"\.experts": MODELOPT, "": fp8((1, 32), name="weight_scale_inv")},
    ),
    "quark": (
        "m2",
        QUARK
        | {
            "exclude": ["*o_proj"],
            "layer_quant_config": {"*attn*": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}},
        },
        {"o_proj": None, "attn": fp8((1, 0), np.ravel), "": fp4("weight")},
    ),
}
KV_SCALES = ("k_proj.k_scale", "v_proj.v_scale", "k_scale", "v_scale", "k_proj.output_scale")


def write_build(folder, name, edit=None, settings=None):
    """Returns the build's folder, and that of the same model in float32. `settings` change the quantization's."""
    model, quantization, makers = BUILDS[name]
    random, exact = np.random.RandomState(0), {}

    def quantize(tensors):
        for weight in [name for name in tensors if re.search(r"model\.layers.*(_proj|output_gate|w\d)\.weight", name)]:
            make = next(make for pattern, make in makers.items() if re.search(pattern, weight))
            if make and "vision" not in weight:
                parts, exact[weight] = make(random, tensors.pop(weight).shape)
                tensors |= {weight.removesuffix("weight") + part: values for part, values in parts.items()}
            if weight.endswith(".k_proj.weight") and "vision" not in weight:
                tensors |= {weight.removesuffix("k_proj.weight") + scale: np.float32(0.5) for scale in KV_SCALES}
        if edit:
            edit(tensors)

    def dequantize(tensors):
        tensors |= {weight: np.float32(values) for weight, values in exact.items()}

    build = tiny.write_checkpoint(folder / "build", model, edit=quantize, **SIZES)
    if isinstance(quantization, tuple):
        (build / quantization[0]).write_text(json.dumps(quantization[1] | (settings or {})))
    else:
        config = json.loads((build / "config.json").read_text())
        (build / "config.json").write_text(
            json.dumps(config | {"quantization_config": quantization | (settings or {})})
        )
    return build, tiny.write_checkpoint(folder / "exact", model, edit=dequantize, **SIZES)
