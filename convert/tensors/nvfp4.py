"""NVFP4 experts: 4-bit floats, with an FP8 scale for each 16 and one number that divides the whole matrix."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np
from jaxtyping import Float32

from convert.config.model import ModelConfig
from convert.config.quantization import NVFP4_GROUP
from convert.errors import CheckpointError
from convert.tensors.specs import BYTE, FP8, Index, Part, ReadRows, require_whole_groups

# Each of these is added to a weight's name. A byte holds two codes, the low nibble first.
PACKED, GROUP_SCALE, GLOBAL_SCALE = "_packed", "_scale", "_global_scale"
MARKER = PACKED


def parts(config: ModelConfig, name: str, shape: tuple[int, ...]) -> Mapping[str, Part]:
    if not config.nvfp4_experts:
        raise CheckpointError(
            f"The checkpoint has {name}{PACKED}, but config.json does not set quantization_config.moe_quant_algo to "
            "NVFP4, so its format is unknown. Restore the original config.json."
        )
    require_whole_groups(name, shape, NVFP4_GROUP, "NVFP4")
    experts, rows, columns = shape
    return {
        name + PACKED: Part((experts, rows, columns // 2), (BYTE,), "NVFP4"),
        name + GROUP_SCALE: Part((experts, rows, columns // NVFP4_GROUP), (FP8,), "NVFP4"),
        name + GLOBAL_SCALE: Part((experts, 1), (np.dtype(np.float32),), "NVFP4"),
    }


def dequantize(config: ModelConfig, name: str, read: ReadRows, index: Index) -> Float32[np.ndarray, "*experts rows in"]:
    packed = read(name + PACKED, index)
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
    scales = read(name + GROUP_SCALE, index).astype(np.float32) / read(name + GLOBAL_SCALE, index[:1])[..., None]
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales.repeat(NVFP4_GROUP, axis=-1)
