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
from convert.tensors.fp8 import SCALE
from convert.tensors.nvfp4 import GLOBAL_SCALE, PACKED
from convert.tensors.specs import FP8, TensorSpec

_FP8_LIMIT = 448.0
_NVFP4_RMS = 2.9  # of the sixteen codes, drawn evenly


class RandomWeights(Metadata):
    """Stands in for a checkpoint. Each matrix keeps the size of what it multiplies, so activations stay near 1."""

    def read(self, shardings: Mapping[str, jax.sharding.Sharding]) -> dict[str, Array]:
        return {
            name: _uniform(np.uint32(zlib.crc32(name.encode())), *self._range(name), self.tensors[name], sharding)
            for name, sharding in shardings.items()
        }

    def _range(self, name: str) -> tuple[float, float]:
        spec, matrix = self.tensors[name], name.rpartition(".")[0] + ".weight"
        if name.endswith("norm.weight"):
            return 0.8 - self.config.norm_offset, 1.2 - self.config.norm_offset
        if name.endswith("bias") or is_adapter(name):
            return -0.01, 0.01
        if name.endswith(PACKED):
            return 0, 256
        if name.endswith(GLOBAL_SCALE):
            divisor = _NVFP4_RMS * math.sqrt(2 * self.tensors[matrix + PACKED].shape[-1])
            return divisor, 1.1 * divisor
        if matrix + PACKED in self.tensors:
            return 0.75, 1.25
        bound = math.sqrt(3 / self.tensors[matrix].shape[-1])
        if not name.endswith(SCALE):
            return (-_FP8_LIMIT, _FP8_LIMIT) if spec.dtype == FP8 else (-bound, bound)
        scale = bound / _FP8_LIMIT
        if self.config.mx_scales:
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
