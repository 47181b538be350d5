"""Routed experts as symmetric 4-bit integers in groups of 32, in compressed-tensors' layout."""

from typing import ClassVar

import numpy as np
from jaxtyping import Float32, Int32

from convert.quantizing.base import Quantizer
from convert.tensors import forms
from convert.tensors.specs import BFLOAT16, Index

GROUP = 32
STEPS = (7.5, 6.75, 7.0, 7.25, 7.75, 8.0, 8.25, 8.5, 8.75)
"""How many steps from zero a group's largest magnitude may lie. The first is plain rounding; codes end at -8 and 7."""

_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP, "symmetric": True, "dynamic": False}
# Engines name MiniMax's modules in different ways, so this lists all that is not a routed expert in any of them.
_IGNORED = ("lm_head", r"self_attn\.", r"shared_experts\.", r"\.gate$", r"mlp\.(gate|up|down|gate_up)_proj")
_VISION = ("vision_tower", "multi_modal_projector", "patch_merge_mlp")
_AT_ONCE = 2**17  # values, so that the search stays in the processor's cache


class Int4Quantizer(Quantizer):
    values, scales, block = forms.PACKED, forms.SCALE, (1, GROUP // 8)
    config: ClassVar = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
        "ignore": [f"re:.*{pattern}" for pattern in (*_IGNORED, *_VISION)],
    }

    def _read_matrix(self, expert: Index, rows: slice, columns: slice) -> Int32[np.ndarray, "rows words"]:
        width = self._shape[-1]
        height = -(-_AT_ONCE // width)
        out = np.empty((rows.stop - rows.start, width // 8), np.int32)
        for start in range(rows.start, rows.stop, height):
            band = slice(start, min(start + height, rows.stop))
            # With a group in each column, NumPy's loops are long ones.
            groups = np.ascontiguousarray(self._source((*expert, band, slice(0, width))).reshape(-1, GROUP).T)
            scales = search_scales(groups, self._finite(np.abs(groups).max(0)))
            self._scales[(*expert, band)] = scales.reshape(-1, width // GROUP)
            codes = (np.rint(groups / scales).clip(-8, 7) + 8).astype(np.uint8)
            packed = np.ascontiguousarray((codes[::2] | codes[1::2] << 4).T)
            out[start - rows.start : band.stop - rows.start] = packed.reshape(-1, width // 2).view(np.int32)
        return out[:, columns]


def search_scales(
    groups: Float32[np.ndarray, "group count"], peaks: Float32[np.ndarray, " count"]
) -> Float32[np.ndarray, " count"]:
    """For each group, the bfloat16 scale that leaves the least squared error, among those that `STEPS` give."""
    # The floor keeps a group of zeros from dividing by zero, and scales from being flushed to zero on a device.
    candidates = np.maximum(peaks / np.float32(STEPS)[:, None], np.finfo(np.float32).tiny)
    candidates = candidates.astype(BFLOAT16).astype(np.float32)
    steps, codes, errors = np.empty_like(groups), np.empty_like(groups), np.empty_like(candidates)
    for scales, error in zip(candidates, errors, strict=True):
        np.multiply(groups, 1 / scales, out=steps)
        steps -= np.rint(steps, out=codes).clip(-8, 7, out=codes)
        np.einsum("gn,gn->n", steps, steps, out=error)
    best = (errors * (candidates / candidates[0]) ** 2).argmin(0)
    return candidates[best, np.arange(len(best))]
