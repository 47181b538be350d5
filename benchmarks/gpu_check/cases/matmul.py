"""The experts of each generation under balanced routing, and quantized dense projections."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_check.case import Case
from pallas_kernels.matmul import MLPWeights, SwiGLU, linear, routed_mlp
from pallas_kernels.matmul.random_weights import random_matrix, random_stack


class _Layer(NamedTuple):
    name: str
    hidden: int
    width: int
    experts: int
    chosen: int
    activation: SwiGLU


_CLAMPED = SwiGLU(alpha=1.702, limit=7.0, offset=1.0)
_M1 = _Layer("M1", 6144, 9216, 32, 2, SwiGLU())
_M2 = _Layer("M2", 3072, 1536, 256, 8, SwiGLU())
_M3 = _Layer("M3", 6144, 3072, 128, 4, _CLAMPED)
_TINY = _Layer("tiny", 128, 128, 4, 1, _CLAMPED)

_FP8 = "FP8 blocks"
_INT4, _AWQ, _INT4_ZEROS = "int4", "int4 with zeros, groups of 128", "int4 with zeros"
_LAYOUTS = {_AWQ: ((1, 128), "float16", True), _INT4_ZEROS: ((1, 32), "bfloat16", True)}
"""The last arguments of `random_matrix`, as AWQ's and compressed-tensors' builds have them."""
# The two versions' sums differ in their last bits, so a few activations round to the other of two FP8 neighbours.
_FP8_ACTIVATIONS_TOLERANCE = 0.02


def tiny() -> list[Case]:
    return [
        _moe(_TINY, "bfloat16", 5),
        _moe(_TINY, "float16", 1),
        _moe(_TINY, _FP8, 100, devices=4, fp8_activations=True),
        *(_projection("tiny", name, 3, 64, 128) for name in (_FP8, "MXFP8", "NVFP4", "MXFP4", _INT4, _AWQ)),
    ]


def released() -> list[Case]:
    return [
        _moe(_M2, _FP8, 1, target_ms=0.050),
        _moe(_M2, _FP8, 32, target_bandwidth=0.97),
        _moe(_M2, _FP8, 8192),
        _moe(_M2, _FP8, 8192, fp8_activations=True, target_ms=3.0),
        _moe(_M2, _INT4, 1),
        _moe(_M2, _INT4, 32, target_bandwidth=0.85),
        _moe(_M2, _AWQ, 32, target_bandwidth=0.85),
        _moe(_M2, _INT4, 8192),
        _moe(_M3, _INT4_ZEROS, 32, target_bandwidth=0.85),
        _moe(_M3, "MXFP4", 32, target_bandwidth=0.85),
        _moe(_M3, "bfloat16", 1),
        _moe(_M3, "bfloat16", 32),
        _moe(_M3, "bfloat16", 8192),
        _moe(_M3, "MXFP8", 8192),
        _moe(_M3, "NVFP4", 32, target_bandwidth=0.85),
        _moe(_M1, "bfloat16", 8192),
        _projection("M2 query", _FP8, 1, 6144, 3072),
        _projection("M2 query", _AWQ, 32, 6144, 3072),
        _projection("M3 query", "MXFP8", 32, 8192, 6144),
    ]


def shards() -> list[Case]:
    return [
        _moe(_M2, _FP8, 1, devices=8, fp8_activations=True),
        _moe(_M2, _FP8, 8192, devices=8, fp8_activations=True),
        _moe(_M3, "MXFP8", 64, devices=8),
        _moe(_M3, "NVFP4", 8192, devices=8),
        _moe(_M2, _AWQ, 8192, devices=8),
        _moe(_M1, "float16", 64, devices=8),
        _projection("an eighth of M2's output", _FP8, 8192, 3072, 768),
        _projection("M3 index key", "MXFP8", 1, 128, 6144),
    ]


def _moe(
    layer: _Layer, weights: str, tokens: int, devices: int = 1, fp8_activations: bool = False, **targets: Any
) -> Case:
    count, matrices = layer.experts // devices, 3 * layer.hidden * layer.width
    choices = (np.arange(tokens)[:, None] + np.arange(layer.chosen) * (layer.experts // layer.chosen)) % layer.experts
    here = choices[choices < count]

    def arguments() -> tuple[Any, ...]:
        for_x, for_routing, for_weights = jax.random.split(jax.random.key(0), 3)
        x = jax.random.normal(for_x, (tokens, layer.hidden), jnp.float16 if weights == "float16" else jnp.bfloat16)
        routing_weights = jax.nn.softmax(jax.random.normal(for_routing, choices.shape))
        inwards, keys = (layer.width, layer.hidden), jax.random.split(for_weights, 3)
        shapes = inwards, inwards, inwards[::-1]
        stacks = MLPWeights(
            *(random_stack(keys[i], count, *_matrix(weights, *shape)) for i, shape in enumerate(shapes))
        )
        return x, jnp.asarray(choices, jnp.int32), routing_weights, stacks

    notes = [weights, *["FP8 activations"] * fp8_activations, *[f"1 of {devices} devices"] * (devices > 1)]
    peer = "torch.grouped_mm" if weights == "bfloat16" else "torch.grouped_mm, weights in bfloat16"
    return Case(
        name=_name(f"{layer.name} experts", tokens, ", ".join(notes)),
        arguments=arguments,
        function=functools.partial(
            routed_mlp, activation=layer.activation, total_experts=layer.experts, fp8_activations=fp8_activations
        ),
        variant="FP8 activations" if fp8_activations else _matrix(weights)[0],
        bytes=len(np.unique(here)) * 3 * _bytes(weights, layer.width, layer.hidden) + tokens * layer.hidden * (2 + 4),
        flops=2 * len(here) * matrices,
        fp8=fp8_activations,
        tolerance=_FP8_ACTIVATIONS_TOLERANCE if fp8_activations else Case.tolerance,
        peers={peer: functools.partial(_torch, layer.activation)}
        if devices == 1 and weights in ("bfloat16", _FP8)
        else {},
        **targets,
    )


def _projection(name: str, weights: str, tokens: int, rows: int, columns: int) -> Case:
    def arguments() -> tuple[Any, ...]:
        for_x, for_weight = jax.random.split(jax.random.key(0))
        x = jax.random.normal(for_x, (tokens, columns), jnp.bfloat16)
        return x, random_matrix(for_weight, *_matrix(weights, rows, columns))

    return Case(
        name=_name(f"{name} projection", tokens, weights),
        arguments=arguments,
        function=linear,
        variant=_matrix(weights)[0],
        bytes=_bytes(weights, rows, columns) + tokens * (2 * columns + 4 * rows),
        flops=2 * tokens * rows * columns,
    )


def _matrix(weights: str, *shape: int) -> tuple[Any, ...]:
    return (_INT4, *shape, *_LAYOUTS[weights]) if weights in _LAYOUTS else (weights, *shape)


@functools.cache
def _bytes(weights: str, rows: int, columns: int) -> int:
    described = jax.eval_shape(lambda: random_matrix(jax.random.key(0), *_matrix(weights, rows, columns)))
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(described))


def _name(what: str, tokens: int, notes: str) -> str:
    return f"matmul {'decode' if tokens <= 64 else 'prefill'}: {what}, {tokens:,} token{'s' * (tokens > 1)}, {notes}"


def _torch(activation: SwiGLU, x: Any, experts: Any, routing_weights: Any, weights: Any) -> Callable[[], object]:
    """The whole layer, from sorting the choices to the weighted sum. FP8 weights are dequantized beforehand."""
    import torch
    from torch.nn.functional import grouped_mm

    def dequantized(stack: Any) -> Any:
        if torch.is_tensor(stack):
            return stack
        scales = (each.repeat_interleave(128, 0).repeat_interleave(128, 1) for each in stack.scales)
        return torch.stack(
            [(values.float() * each).to(x.dtype) for values, each in zip(stack.values, scales, strict=True)]
        )

    gate, up, down = (dequantized(stack).mT for stack in weights)
    numbers = torch.arange(len(gate), device=x.device, dtype=experts.dtype)

    def run() -> object:
        keys, order = experts.flatten().sort()
        ends = torch.searchsorted(keys, numbers, right=True, out_int32=True)
        rows = x[order // experts.shape[1]]
        gates, ups = grouped_mm(rows, gate, offs=ends), grouped_mm(rows, up, offs=ends)
        if activation.limit is None:
            activations = torch.nn.functional.silu(gates) * ups
        else:
            gates, ups = gates.clamp(max=activation.limit), ups.clamp(-activation.limit, activation.limit)
            activations = (ups + activation.offset) * gates * torch.sigmoid(activation.alpha * gates)
        outputs = grouped_mm(activations, down, offs=ends)[order.argsort()].unflatten(0, experts.shape)
        return torch.bmm(routing_weights.to(x.dtype)[:, None], outputs)[:, 0]

    return run
