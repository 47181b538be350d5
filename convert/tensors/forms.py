"""The three forms that a quantized matrix [out, in] has in memory, whatever its file's format.

FP8    `weight` E4M3, times `weight_scale_inv`: a float or an exponent byte for each block
FP4    `weight_packed` uint8 [out, in/2], times `weight_scale`: an E4M3 or an exponent byte for each group,
       over any `weight_global_scale`
int4   `weight_packed` uint16 [out, in/4], less `weight_zero_point` (a byte for each group) or else 8, times
       `weight_scale`. Groups are runs of columns, unless `weight_g_idx` [in] gives each column's.

Packed codes are in column order from the lowest nibble up.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from jaxtyping import Float32, Integer, UInt8

from convert.config.model import ModelConfig
from convert.tensors.specs import BYTE, Index
from convert.tensors.weights import Weights, read_rows

WEIGHT, FP8_SCALE = "weight", "weight_scale_inv"
PACKED, SCALE, GLOBAL_SCALE = "weight_packed", "weight_scale", "weight_global_scale"
ZERO_POINT, G_IDX = "weight_zero_point", "weight_g_idx"
INT4 = np.dtype(np.uint16)


def fp8_block(config: ModelConfig, values: Sequence[int], scales: Sequence[int]) -> tuple[int, int]:
    """The shapes alone do not give it, since a matrix's edge may cut its last blocks short."""
    assert config.quantization is not None
    return next(each.block_in(values) for each in config.quantization.schemes if each.blocks_in(values) == scales[-2:])


def nibbles(words: Integer[np.ndarray, "*rows words"]) -> UInt8[np.ndarray, "*rows codes"]:
    pairs = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)


def dequantize(weights: Weights, config: ModelConfig, module: str, index: Index) -> Float32[np.ndarray, "*rows in"]:
    """Whole rows of a matrix that `weights` has in one of these forms. `index` is any experts, and then the rows."""
    *experts, rows = index

    def read(name: str, *index: slice) -> np.ndarray:
        return read_rows(weights, f"{module}.{name}", (*experts, *index))

    def has(name: str) -> bool:
        return f"{module}.{name}" in weights.tensors

    if has(FP8_SCALE):
        height, width = fp8_block(config, *(weights.tensors[f"{module}.{name}"].shape for name in (WEIGHT, FP8_SCALE)))
        values, blocks = _E4M3[read(WEIGHT, rows).view(np.uint8)], np.arange(rows.start, rows.stop) // height
        scales = _as_float32(read(FP8_SCALE, slice(int(blocks[0]), int(blocks[-1]) + 1)))
        return values * scales[..., blocks - blocks[0], :].repeat(width, axis=-1)[..., : values.shape[-1]]

    packed, scales = read(PACKED, rows), _as_float32(read(SCALE, rows))
    codes = nibbles(packed)
    in_order = np.arange(codes.shape[-1]) // (codes.shape[-1] // scales.shape[-1])
    g_idx = np.broadcast_to(read(G_IDX)[..., None, :] if has(G_IDX) else in_order, codes.shape)
    if packed.dtype == INT4:
        zeros = np.take_along_axis(read(ZERO_POINT, rows), g_idx, -1) if has(ZERO_POINT) else 8
        values = codes.astype(np.float32) - zeros
    else:
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        scales = scales / read(GLOBAL_SCALE)[..., None] if has(GLOBAL_SCALE) else scales
    return values * np.take_along_axis(scales, g_idx, -1)


# Looking a byte up is several times faster than the cast.
_E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def _as_float32(scales: np.ndarray) -> Float32[np.ndarray, "..."]:
    return (scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == BYTE else scales).astype(np.float32)
