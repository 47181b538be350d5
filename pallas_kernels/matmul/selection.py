"""Which implementation of a product runs."""

from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import dispatch
from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.matmul import xla
from pallas_kernels.matmul.dense import MLPWeights, SwiGLU
from pallas_kernels.matmul.quantized import AdaptedWeight, QuantizedWeight, Weight, format_of
from pallas_kernels.matmul.random_weights import random_experts
from pallas_kernels.matmul.tiles import CHUNK, SLAB


def select_kernels(kernels: Kernels, dtype: jnp.dtype, weights: Sequence[Weight], fp8_activations: bool) -> Choice:
    """Resolve `kernels` for a product with one matrix, or with an MLP's three. Each format is checked once."""
    formats = tuple(sorted(set(map(format_of, weights))))
    obstacle = _obstacle(dtype, weights, fp8_activations)
    op = f"the product of {'FP8' if fp8_activations else dtype} activations and {' and '.join(formats)}"
    return dispatch.select(op, kernels, _last, _sample, (dtype, formats, fp8_activations, obstacle))


def implementation(choice: Choice) -> ModuleType:
    """The module that holds `linear`, `mlp` and `routed_mlp`."""
    if choice == "xla":
        return xla
    from pallas_kernels.matmul import hopper  # Mosaic GPU is slow to import, and old versions lack what it uses.

    return hopper


def _last(*settings: str | None) -> str | None:
    """The shapes are judged beforehand, so that all those which the kernel takes share one check."""
    return settings[-1]


def _obstacle(dtype: jnp.dtype, weights: Sequence[Weight], fp8_activations: bool) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"the kernel takes activations in bfloat16 or float16, not {dtype}"
    if len({(format_of(weight), getattr(weight, "block", None)) for weight in weights[:2]}) > 1:
        return "the kernel needs the gate and the up matrix in one format"
    for weight in weights:
        if isinstance(weight, AdaptedWeight):
            return "the kernel takes no adapter, which `minimax-jax export` can merge"
        rows, columns = weight.shape[-2:]
        if rows % SLAB or columns % CHUNK:
            return f"the kernel needs matrices whose sides are multiples of {SLAB}, not {rows} x {columns}"
        if not isinstance(weight, QuantizedWeight):
            if weight.dtype != dtype:
                return f"the kernel cannot multiply {dtype} activations by {weight.dtype} weights"
        elif weight.values.dtype not in (jnp.float8_e4m3fn, jnp.uint8):
            return f"the kernel cannot widen {weight.values.dtype}"
        elif not _takes_blocks(weight, fp8_activations):
            return f"the kernel does not take {format_of(weight)} whose blocks are {list(weight.block)}"
    return None


def _takes_blocks(weight: QuantizedWeight, fp8_activations: bool) -> bool:
    rows, columns = weight.block
    if weight.scales.dtype == jnp.float32 and rows % SLAB == 0 and columns % CHUNK == 0:
        return True
    return not fp8_activations and rows == 1 and columns in (16, 32)


def _sample(
    choice: Choice, dtype: jnp.dtype, formats: tuple[str, ...], fp8_activations: bool, _: None
) -> list[jax.Array]:
    """Routed experts in small tiles and a dense MLP in large ones, deep enough to reuse the kernel's stages."""
    ops, rng, results = implementation(choice), np.random.default_rng(0), []
    # The tensor cores sum small whole numbers exactly, so FP8 neurons are rounded alike by both versions.
    x = jnp.asarray(rng.choice([-2, -1, 0, 1, 2], (130, 768)), dtype)
    experts, shares = jnp.asarray(rng.integers(-1, 3, (9, 2)), jnp.int32), jnp.asarray(rng.random((9, 2)), jnp.float32)
    activation = SwiGLU(1.702, 2.0, 1.0)

    @jax.jit
    def run(weights: MLPWeights) -> list[jax.Array]:
        weights = jax.tree.map(
            lambda array: jnp.round(array) if fp8_activations and array.itemsize == 1 else array, weights
        )
        first = jax.tree.map(lambda stack: stack[0], weights)
        return [
            ops.routed_mlp(x[:9], experts, shares, weights, activation, 4, fp8_activations),
            ops.mlp(x, first, activation, fp8_activations),
        ]

    for name in formats:
        results += run(random_experts(jax.random.key(0), name, 3, 768, 128))
    return results
