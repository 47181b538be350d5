"""The outside reference's own reading of quantized files, code by code. It shares nothing with `convert`'s."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float32, Int

Tensors = dict[str, np.ndarray]
"""Floats, FP8 among them, are float32."""

_E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_AWQ_SHIFTS = [0, 16, 4, 20, 8, 24, 12, 28]
_UNUSED = ("_scale", "_zero_point", ".weight_shape")


def read_settings(folder: Path, in_config: dict[str, Any] | None) -> dict[str, Any]:
    beside = folder / "quantize_config.json"
    settings = (json.loads(beside.read_bytes()) if beside.exists() else {}) | (in_config or {})
    return {key: value for key, value in settings.items() if value is not None}


def dequantize(tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    """With one float32 `weight` in place of each quantized module's tensors, and no scales for activations."""
    modules: dict[str, Tensors] = {}
    for name, values in tensors.items():
        module, _, part = name.rpartition(".")
        modules.setdefault(module, {})[part] = values
    result: Tensors = {}
    for module, parts in modules.items():
        if parts.keys() & {"qweight", "weight_scale", "weight_scale_inv"}:
            adapter = {name: parts[name] for name in parts if name.startswith("lora_")}
            parts = {"weight": np.ascontiguousarray(_matrix(parts, settings), np.float32), **adapter}
        result |= {f"{module}.{name}": parts[name] for name in parts if not f".{name}".endswith(_UNUSED)}
    return result


def _matrix(parts: Tensors, settings: dict[str, Any]) -> Float32[np.ndarray, "out in"]:
    if "qweight" in parts:
        return _transposed_integers(parts, settings)
    values = parts.get("weight_packed", parts.get("weight"))
    scales = parts.get("weight_scale", parts.get("weight_scale_inv"))
    assert values is not None
    assert scales is not None
    if values.dtype == np.int32:
        zeros = _unpack(parts["weight_zero_point"].T).T if "weight_zero_point" in parts else 8
        return _integers(_unpack(values), zeros, scales, parts.get("weight_g_idx"))
    if scales.dtype == np.uint8:
        scales = np.exp2(np.float32(scales) - 127)
    if values.dtype == np.uint8:
        values = _E2M1[_unpack(values)]
        scales = scales * parts.get("weight_scale_2", 1) / parts.get("weight_global_scale", 1)
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    schemes = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
    blocks = [settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
    blocks.append(np.array(values.shape) // scales.shape)
    rows, columns = next(
        block for block in blocks if block is not None and tuple(-(-np.array(values.shape) // block)) == scales.shape
    )
    return values * scales.repeat(rows, 0).repeat(columns, 1)[: values.shape[0], : values.shape[1]]


def _transposed_integers(parts: Tensors, settings: dict[str, Any]) -> Float32[np.ndarray, "out in"]:
    words, scales = parts["qweight"], parts["scales"].T
    if words.shape[1] != len(scales):
        return _integers(_unpack(words, _AWQ_SHIFTS).T, _unpack(parts["qzeros"], _AWQ_SHIFTS).T, scales, None)
    labels = {settings.get(key) for key in ("checkpoint_format", "format", "packing_format")}
    zeros = (_unpack(parts["qzeros"]).T + labels.isdisjoint({"gptq_v2", "auto_round", "auto_round:gptqmodel"})) % 16
    overrides = [*settings.get("dynamic", {}).values(), *settings.get("extra_config", {}).values()]
    symmetric = all(each.get("sym", True) for each in (settings, *overrides))
    return _integers(_unpack(words.T), 8 if symmetric else zeros, scales, parts.get("g_idx"))


def _integers(
    codes: Int[np.ndarray, "out in"], zeros: Any, scales: Float32[np.ndarray, "out groups"], g_idx: np.ndarray | None
) -> Float32[np.ndarray, "out in"]:
    group = np.arange(codes.shape[1]) * scales.shape[1] // codes.shape[1] if g_idx is None else g_idx
    return np.float32(codes - np.broadcast_to(zeros, scales.shape)[:, group]) * scales[:, group]


def _unpack(words: Int[np.ndarray, "rows words"], shifts: list[int] | None = None) -> Int[np.ndarray, "rows codes"]:
    nibbles = [(words >> shift & 15).astype(np.int8) for shift in shifts or range(0, 8 * words.itemsize, 4)]
    return np.stack(nibbles, -1).reshape(len(words), -1)
