"""FP8 weights with a scale for each block. MXFP8 is the same with blocks of 1 by 32, and scales that are exponents."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from jaxtyping import Float, Float32

from convert.config.model import ModelConfig
from convert.config.quantization import FP8_BLOCK
from convert.errors import CheckpointError
from convert.tensors.specs import BYTE, FLOATS, FP8, Index, Part, ReadRows, TensorSpec, require_whole_groups

SCALE = "_scale_inv"
"""Added to a weight's name for its scales. They multiply the weight, despite the name."""
MARKER = SCALE
QUANTIZATION_CONFIG: dict[str, Any] = {
    "quant_method": "fp8",
    "fmt": FP8.name,
    "activation_scheme": "dynamic",
    "weight_block_size": list(FP8_BLOCK),
}
"""What config.json says of such weights."""

_ROWS, _COLUMNS = FP8_BLOCK
_LARGEST = np.float32(ml_dtypes.finfo(FP8).max)


def parts(config: ModelConfig, name: str, shape: tuple[int, ...]) -> Mapping[str, Part]:
    """A weight in FP8 blocks or MXFP8, whichever the config names."""
    if config.weight_block is None:
        raise CheckpointError(
            f"The checkpoint has FP8 scales for {name}, but config.json has no quantization_config to give "
            "their weight_block_size. Restore the original config.json."
        )
    rows, columns = config.weight_block
    label = "MXFP8" if config.mx_scales else "FP8 blocks"
    if config.mx_scales:
        require_whole_groups(name, shape, columns, label)
    scales = (*shape[:-2], math.ceil(shape[-2] / rows), math.ceil(shape[-1] / columns))
    return {
        name: Part(shape, (FP8,), label),
        name + SCALE: Part(scales, (BYTE,) if config.mx_scales else FLOATS, label),
    }


def dequantize(config: ModelConfig, name: str, read: ReadRows, index: Index) -> Float32[np.ndarray, "*experts rows in"]:
    assert config.weight_block is not None
    (height, width), values, (*experts, rows) = config.weight_block, read(name, index), index
    blocks = np.arange(rows.start, rows.stop) // height
    scales = read(name + SCALE, (*experts, slice(int(blocks[0]), int(blocks[-1]) + 1)))
    scales = scales.view(ml_dtypes.float8_e8m0fnu) if config.mx_scales else scales
    scales = scales.astype(np.float32)[..., blocks - blocks[0], :].repeat(width, axis=-1)
    return values.astype(np.float32) * scales[..., : values.shape[-1]]


class Quantizer:
    """Gives a weight's FP8 values. Its scales are found on the way, so that the source is read only once."""

    def __init__(
        self, name: str, source: Callable[[Index], np.ndarray], weight: TensorSpec, scales: TensorSpec
    ) -> None:
        self._name, self._source, self._shape = name, source, weight.shape
        self._scales = np.empty(scales.shape, scales.dtype)

    def read_weight(self, index: Index) -> Float[np.ndarray, "*experts rows columns"]:
        """Any box. It is extended to whole blocks, so boxes that share a block find the same scale for it."""
        *experts, rows, columns = index
        top, left = rows.start // _ROWS * _ROWS, columns.start // _COLUMNS * _COLUMNS
        right = min(-(-columns.stop // _COLUMNS) * _COLUMNS, self._shape[-1])
        starts = range(top, rows.stop, _ROWS)
        out = np.empty([*(axis.stop - axis.start for axis in experts), len(starts) * _ROWS, right - left], FP8)
        # One row of blocks at a time keeps the float32 copies small enough for the processor's cache.
        for place in np.ndindex(out.shape[:-2]):
            expert = [axis.start + offset for axis, offset in zip(experts, place, strict=True)]
            for start in starts:
                band = slice(start, min(start + _ROWS, self._shape[-2]))
                values = self._source((*(slice(one, one + 1) for one in expert), band, slice(left, right)))
                scales = self._quantize(values.reshape(values.shape[-2:]), out[place][start - top : band.stop - top])
                self._scales[(*expert, start // _ROWS)][left // _COLUMNS :][: len(scales)] = scales
        return out[..., rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]

    def read_scales(self, index: Index) -> Float32[np.ndarray, "*experts row_blocks column_blocks"]:
        """Right only once all of the weight has been read."""
        return self._scales[index]

    def _quantize(
        self, values: Float[np.ndarray, "rows columns"], out: Float[np.ndarray, "rows columns"]
    ) -> Float32[np.ndarray, " blocks"]:
        """Fills `out` with one row of blocks, each scaled so that its largest value is FP8's largest."""
        values = _upcast(values)
        peaks = np.maximum.reduceat(np.abs(values).max(axis=0), np.arange(0, values.shape[1], _COLUMNS))
        if not np.isfinite(peaks).all():
            raise CheckpointError(
                f"{self._name} holds NaN or infinity, so it cannot be quantized. Download the checkpoint again."
            )
        # The floor keeps a block of zeros from dividing by zero, and scales from being flushed to zero on a device.
        scales = np.maximum(peaks / _LARGEST, np.finfo(np.float32).tiny)
        values /= scales.repeat(_COLUMNS)[: values.shape[1]]
        out[...] = values.clip(-_LARGEST, _LARGEST, out=values)
        return scales


def _upcast(values: Float[np.ndarray, "*shape"]) -> Float32[np.ndarray, "*shape"]:
    """A float32 copy. A bfloat16 is the upper half of one, and shifting is several times faster than the cast."""
    if values.dtype == ml_dtypes.bfloat16:
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32)
