"""The public products: their contract, the checks of their arguments, and their gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.dispatch import Choice, Kernels, native_or_xla
from pallas_kernels.matmul.dense import MLPWeights, SwiGLU, low_rank
from pallas_kernels.matmul.quantized import AdaptedWeight, QuantizedWeight, Weight, format_of
from pallas_kernels.matmul.selection import Routing, implementation, select_kernels
from pallas_kernels.native.library import differentiated_as

_SILU = SwiGLU()


def linear(
    x: Float[Array, "tokens in"],
    weight: Weight,
    *,
    kernels: Kernels = "auto",
    fp8_activations: bool = False,
    narrow: bool = False,
) -> Float[Array, "tokens out"]:
    """`x @ weight.T`, for a weight stored [out, in]. On a GPU, a weight that is not quantized is an XLA dot.

    The result is float32, or with `narrow` is rounded from that to the dtype of `x`.
    """
    _check(x, [weight], 2, fp8_activations)
    if isinstance(weight, AdaptedWeight):
        base = linear(x, jax.lax.stop_gradient(weight.base), kernels=kernels, fp8_activations=fp8_activations)
        return (base + low_rank(x, weight)).astype(x.dtype if narrow else jnp.float32)
    choice = _dense_choice(kernels, x, [weight], fp8_activations)
    return _run(choice, "linear", (fp8_activations, narrow), x, weight)


def mlp(
    x: Float[Array, "tokens hidden"],
    weights: MLPWeights,
    activation: SwiGLU = _SILU,
    *,
    kernels: Kernels = "auto",
    fp8_activations: bool = False,
) -> Float32[Array, "tokens hidden"]:
    """`activation(x @ gate.T, x @ up.T) @ down.T`. On a GPU, if no weight is quantized, these are XLA dots."""
    _check(x, weights, 2, fp8_activations)
    if any(isinstance(weight, AdaptedWeight) for weight in weights) and not fp8_activations:
        product = functools.partial(linear, kernels=kernels)
        return product(activation(product(x, weights.gate), product(x, weights.up)).astype(x.dtype), weights.down)
    choice = _dense_choice(kernels, x, weights, fp8_activations, activation)
    return _run(choice, "mlp", (activation, fp8_activations), x, weights)


def routed_mlp(
    x: Float[Array, "tokens hidden"],
    experts: Int[Array, "tokens chosen"],
    routing_weights: Float32[Array, "tokens chosen"],
    weights: MLPWeights,
    activation: SwiGLU = _SILU,
    *,
    total_experts: int | None = None,
    dtype: DTypeLike | None = None,
    kernels: Kernels = "auto",
    fp8_activations: bool = False,
) -> Float32[Array, "tokens hidden"]:
    """Each token's chosen experts' outputs, summed by their routing weights. A choice outside the stack is skipped.

    If the stack is one device's part of `total_experts`, saying so gives tiles of the right size. With `dtype`, `x` is
    first rounded to that.
    """
    _check(x, weights, 3, fp8_activations)
    if experts.ndim != 2 or len(experts) != len(x) or routing_weights.shape != experts.shape or 0 in experts.shape:
        raise ValueError(
            f"experts and routing_weights must both be [tokens, chosen] and not empty, for {len(x)} tokens; "
            f"got {list(experts.shape)} and {list(routing_weights.shape)}"
        )
    routing = Routing(weights.gate.shape[0], total_experts or weights.gate.shape[0], experts.shape[1])
    settings = activation, routing.total_experts, fp8_activations, jnp.dtype(dtype or x.dtype)
    choice = select_kernels(
        kernels, jax.ShapeDtypeStruct(x.shape, settings[3]), weights, fp8_activations, activation, routing
    )
    arrays = jax.tree.map(jnp.asarray, (x, experts.astype(jnp.int32), routing_weights, weights))
    return _run(choice, "routed_mlp", settings, *arrays)


def _dense_choice(
    kernels: Kernels, x: Array, weights: Sequence[Weight], fp8_activations: bool, activation: SwiGLU | None = None
) -> Choice:
    if len(x) and any(isinstance(weight, QuantizedWeight) for weight in weights):
        return select_kernels(kernels, x, weights, fp8_activations, activation)
    return native_or_xla(kernels)  # On a GPU that is cuBLAS, which is the right kernel.


def _run(choice: Choice, op: str, settings: tuple[Any, ...], *arrays: Any) -> Array:
    def version(choice: Choice, *arrays: Any) -> Array:
        return getattr(implementation(choice), op)(*arrays, *settings)

    if choice == "native":
        return differentiated_as(functools.partial(version, "xla"), functools.partial(version, choice), *arrays)
    return version(choice, *arrays) if choice == "xla" else _on_kernel(op, settings, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _launch(op: str, settings: tuple[Any, ...], *arrays: Any) -> Array:
    return getattr(implementation("pallas"), op)(*arrays, *settings)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _on_kernel(op: str, settings: tuple[Any, ...], *arrays: Any) -> Array:
    return _launch(op, settings, *arrays)


def _forward(op: str, settings: tuple[Any, ...], *arrays: Any) -> tuple[Array, tuple[Any, ...]]:
    return _on_kernel(op, settings, *arrays), arrays


def _backward(op: str, settings: tuple[Any, ...], arrays: tuple[Any, ...], d_out: Array) -> tuple[Any, ...]:
    return jax.vjp(functools.partial(_run, "xla", op, settings), *arrays)[1](d_out)


_on_kernel.defvjp(_forward, _backward)


def _check(x: Array, weights: Sequence[Weight], axes: int, fp8_activations: bool) -> None:
    shapes = [list(weight.shape) for weight in weights]
    if x.ndim != 2 or len(shapes[0]) != axes or shapes[0][-1] != x.shape[1]:
        expected = "[experts, out, in]" if axes == 3 else "[out, in]"
        raise ValueError(f"x must be [tokens, in] and the weights {expected}, got {list(x.shape)} and {shapes[0]}")
    *stack, width, hidden = shapes[0]
    if shapes[1:] not in ([], [shapes[0], [*stack, hidden, width]]):
        raise ValueError(f"gate and up must have one shape, and down its transpose; got {shapes}")
    for name in map(format_of, weights):
        if fp8_activations and name != "FP8 blocks":
            raise ValueError(f"fp8_activations=True needs weights in FP8 blocks, and these are {name}")
