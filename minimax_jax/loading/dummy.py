"""Random weights for any config, made on the devices. They depend on a tensor's name alone, and not on the mesh."""

import functools
import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from convert.lora.adapters import is_adapter
from convert.metadata import Metadata
from convert.tensors import forms
from convert.tensors.specs import BYTE, FP8, TensorSpec
from convert.tensors.vision import VISION

_FP8_LIMIT = 448.0
_FP4_RMS, _INT4_RMS = 2.9, 4.6  # of the sixteen codes, drawn evenly


class RandomWeights(Metadata):
    """Stands in for a checkpoint, and is read once it is `repacked`.

    Each matrix keeps the size of what it multiplies, so activations stay near 1.
    """

    def read(self, shardings: Mapping[str, jax.sharding.Sharding]) -> dict[str, Array]:
        return {
            name: _uniform(np.uint32(zlib.crc32(name.encode())), *self._range(name), self.tensors[name], sharding)
            for name, sharding in shardings.items()
        }

    def _range(self, name: str) -> tuple[float, float]:
        (module, _, part), spec = name.rpartition("."), self.tensors[name]
        if name.startswith(VISION) and part == "weight":
            bound = math.sqrt(3 / math.prod(spec.shape[1:]))
            return (-bound, bound) if spec.shape[1:] else (0.8, 1.2)
        if name.endswith("norm.weight"):
            return 0.8 - self.config.norm_offset, 1.2 - self.config.norm_offset
        if name.endswith("bias") or is_adapter(name):
            return -0.01, 0.01
        if packed := self.tensors.get(f"{module}.{forms.PACKED}"):
            return self._packed_range(module, part, packed)
        bound = math.sqrt(3 / self.tensors[f"{module}.weight"].shape[-1])
        if part == forms.FP8_SCALE:
            return _near(bound / _FP8_LIMIT, spec)
        return (-_FP8_LIMIT, _FP8_LIMIT) if spec.dtype == FP8 else (-bound, bound)

    def _packed_range(self, module: str, part: str, packed: TensorSpec) -> tuple[float, float]:
        scales, columns = self.tensors[f"{module}.{forms.SCALE}"], 2 * packed.dtype.itemsize * packed.shape[-1]
        size = (_INT4_RMS if packed.dtype == forms.INT4 else _FP4_RMS) * math.sqrt(columns)
        return {
            forms.PACKED: (0, 256**packed.dtype.itemsize),
            forms.SCALE: _near(1 if scales.dtype == FP8 else 1 / size, scales),
            forms.GLOBAL_SCALE: (size, 1.1 * size),
            forms.ZERO_POINT: (7, 9),
            forms.G_IDX: (0, scales.shape[-1]),
        }[part]


def _near(scale: float, spec: TensorSpec) -> tuple[float, float]:
    if spec.dtype == BYTE:
        exponent = 127 + math.floor(math.log2(scale))
        return exponent, exponent + 2
    return 0.75 * scale, 1.25 * scale


@functools.partial(jax.jit, static_argnames=("spec", "sharding"))
def _uniform(seed: UInt32[Any, ""], low: float, high: float, spec: TensorSpec, sharding: Any) -> Array:
    """A hash of each element's index. `jax.random` would hold several 32-bit arrays of the tensor's size on a CPU."""
    bits = seed
    for axis in range(len(spec.shape)):
        bits = _mix(bits + lax.broadcasted_iota(jnp.uint32, spec.shape, axis))
    values = low + (high - low) * ((bits >> 16).astype(jnp.float32) / 2**16)
    return lax.with_sharding_constraint(values.astype(spec.dtype), sharding)


def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 15)) * np.uint32(multiplier)
    return x ^ (x >> 16)
