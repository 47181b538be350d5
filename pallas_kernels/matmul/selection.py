"""Which implementation of a product runs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import dispatch
from pallas_kernels.checking import Check
from pallas_kernels.common.random_steps import normal, step_size, whole_numbers
from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.matmul.dense import MLPWeights, SwiGLU
from pallas_kernels.matmul.quantized import AdaptedWeight, QuantizedWeight, Weight, base_of, format_of
from pallas_kernels.matmul.random_weights import random_stack
from pallas_kernels.matmul.tiles import CHUNK, SLAB

implementation = functools.partial(dispatch.implementation, __package__)


class Routing(NamedTuple):
    experts: int
    """In the stack."""
    total_experts: int
    chosen: int


def select_kernels(
    kernels: Kernels,
    x: jax.Array | jax.ShapeDtypeStruct,
    weights: Sequence[Weight],
    fp8_activations: bool,
    activation: SwiGLU | None = None,
    routing: Routing | None = None,
) -> Choice:
    """Resolve `kernels` for a product with one matrix, or with an MLP's three."""
    formats = " and ".join(sorted(set(map(format_of, weights))))
    op = f"the product of {'FP8' if fp8_activations else x.dtype} activations and {formats}"
    ranks = {weight.a.shape[-2] if isinstance(weight, AdaptedWeight) else 0 for weight in weights}
    matrices = tuple(map(_description, bases := list(map(base_of, weights))))
    shapes = (
        x.dtype.name,
        matrices,
        fp8_activations,
        activation and dataclasses.astuple(activation),
        routing,
        max(ranks),
    )
    check = Check(op, _sample, shapes, step_size(x.shape[0])[:1])
    if max(ranks) and (len(ranks) > 1 or fp8_activations):
        return dispatch.select(check, kernels, "the kernel takes adapters of one rank, and with no FP8 activations")
    return dispatch.select(check, kernels, _obstacle(x.dtype, bases, fp8_activations))


def _description(weight: Weight) -> tuple[Any, ...]:
    """The arguments of `random_matrix` for one like it."""
    plain = format_of(weight), *weight.shape[-2:]
    if not isinstance(weight, QuantizedWeight):
        return plain
    return *plain, weight.block, weight.scales.dtype.name, weight.zeros is not None


def _obstacle(dtype: jnp.dtype, weights: Sequence[jax.Array | QuantizedWeight], fp8_activations: bool) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"the kernel takes activations in bfloat16 or float16, not {dtype}"
    if len({(format_of(weight), getattr(weight, "block", None)) for weight in weights[:2]}) > 1:
        return "the kernel needs the gate and the up matrix in one format"
    for weight in weights:
        rows, columns = weight.shape[-2:]
        if rows % SLAB or columns % CHUNK:
            return f"the kernel needs matrices whose sides are multiples of {SLAB}, not {rows} x {columns}"
        if not isinstance(weight, QuantizedWeight):
            if weight.dtype != dtype:
                return f"the kernel cannot multiply {dtype} activations by {weight.dtype} weights"
        elif weight.values.dtype not in (jnp.float8_e4m3fn, jnp.uint8, jnp.uint16):
            return f"the kernel cannot dequantize {weight.values.dtype}"
        elif weight.g_idx is not None:
            return "the kernel takes no weights in act-order"
        elif not _takes_blocks(weight, fp8_activations):
            return f"the kernel does not take {format_of(weight)} whose blocks are {list(weight.block)}"
    return None


def _takes_blocks(weight: QuantizedWeight, fp8_activations: bool) -> bool:
    rows, columns = weight.block
    if weight.scales.dtype == jnp.float32 and rows % SLAB == 0 and columns % CHUNK == 0:
        return True
    # A group's codes must fill a tile of registers, which is 8 wide.
    return (
        not fp8_activations
        and rows == 1
        and (columns % CHUNK == 0 or (columns in (16, 32) and columns >= 8 * weight.packing))
    )


def _sample(
    choice: Choice,
    dtype: str,
    matrices: list[list[Any]],
    fp8_activations: bool,
    activation: list[float] | None,
    routing: list[int] | None,
    rank: int,
    tokens: int,
) -> list[jax.Array]:
    ops, x = implementation(choice), whole_numbers(0, (tokens, matrices[0][2]), dtype)
    count, total, chosen = routing or (None, 0, 0)
    frozen = (tuple(tuple(part) if isinstance(part, list) else part for part in each) for each in matrices)
    weights = [_random_weight(seed, count, each, fp8_activations) for seed, each in enumerate(frozen)]
    weights = [_with_adapter(each, rank) for each in weights] if rank else weights
    if activation is None:
        return [
            jax.jit(ops.linear, static_argnums=(2, 3))(x, *weights, fp8_activations, each) for each in (False, True)
        ]
    if count is None:
        return [jax.jit(ops.mlp, static_argnums=(2, 3))(x, MLPWeights(*weights), SwiGLU(*activation), fp8_activations)]
    # Half of the tokens choose among this stack alone, so that even one token has work, and some tiles fill up.
    rng = np.random.default_rng(0)
    elsewhere = (np.arange(max(total, chosen)) >= count) & (np.arange(tokens)[:, None] % 2 == 0)
    experts = (rng.random(elsewhere.shape) + elsewhere).argsort()[:, :chosen].astype(np.int32)
    arrays = x.astype(jnp.float32), experts, rng.random(experts.shape, np.float32), MLPWeights(*weights)
    settings = SwiGLU(*activation), total, fp8_activations, dtype
    return [jax.jit(ops.routed_mlp, static_argnums=(4, 5, 6, 7))(*arrays, *settings)]


def _with_adapter(weight: Any, rank: int) -> Weight:
    *stack, rows, columns = weight.shape
    a, b = normal(1, (*stack, rank, columns), "float32"), normal(2, (*stack, rows, rank), "float32")
    # Rounded here, or a version that multiplies in float32 would have other factors than one that does not.
    a, b = (each.astype(jnp.bfloat16).astype(jnp.float32) for each in (a / columns**0.5, b / rank**0.5))
    return AdaptedWeight(weight, a, b)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _random_weight(seed: int, count: int | None, description: tuple[Any, ...], whole: bool) -> Weight:
    """`whole` rounds FP8 values to whole numbers, so that both versions' sums are exact and their activations alike."""
    stack = random_stack(jax.random.key(seed), count or 1, *description)
    stack = jax.tree.map(lambda array: jnp.round(array) if whole and array.itemsize == 1 else array, stack)
    return stack if count else jax.tree.map(lambda array: array[0], stack)
