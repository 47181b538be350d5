"""The public op, its gradient, and the choice of its implementation."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float32, Int

from pallas_kernels import dispatch
from pallas_kernels.checking import Check
from pallas_kernels.common.random_steps import step_size, whole_numbers
from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.router import xla
from pallas_kernels.router.xla import Chosen, Hidden, Weight

MOST_EXPERTS = 256
MOST_TOKENS = 8192
"""Past this the work outweighs its launches, and a block for each token is too little."""

implementation = functools.partial(dispatch.implementation, __package__)


def choose_experts(
    x: Hidden,
    weight: Weight,
    bias: Float32[Array, "*tokens experts"] | None,
    count: int,
    scoring: Literal["softmax", "sigmoid"],
    *,
    first: Int[ArrayLike, ""] = 0,
    live: Bool[Array, " tokens"] | None = None,
    kernels: Kernels = "auto",
) -> Chosen:
    """Each token's `count` best experts, the best first and the earlier of equals, and their scores as shares of 1.

    The bias counts only for choosing. Experts are numbered from `first`, as a device that holds only some of them
    needs, and a token that is not `live` chooses -1.
    """
    (tokens, hidden), experts = x.shape, len(weight)
    if (
        {x.dtype.name, weight.dtype.name} != {"float32"}
        or weight.shape != (experts, hidden)
        or not 0 < count <= experts
    ):
        raise ValueError(
            f"x must be float32 [tokens, hidden] and the weight float32 [at least {count} experts, hidden], got "
            f"{x.dtype} {list(x.shape)} and {weight.dtype} {list(weight.shape)}"
        )
    live = (jnp.ones(tokens) if live is None else live).astype(jnp.int32)
    arrays = x, weight, bias, jnp.asarray(first, jnp.int32).reshape(1), live
    # Every released model's router is one that the kernel takes. A bias for each token is for replaying choices.
    if tokens <= MOST_TOKENS and experts % 8 == 0 and experts <= MOST_EXPERTS and (bias is None or bias.ndim == 1):
        check = Check("the router", _sample, (experts, hidden, count, scoring, bias is not None), step_size(tokens)[:1])
        if dispatch.select(check, kernels, None) == "pallas":
            return _on_kernel(count, scoring, *arrays)
    return xla.choose_experts(*arrays, count, scoring, kernels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _on_kernel(count: int, scoring: str, *arrays: Any) -> Chosen:
    return implementation("pallas").choose_experts(*arrays, count, scoring)


def _forward(count: int, scoring: str, *arrays: Any) -> tuple[Chosen, tuple[Any, ...]]:
    return _on_kernel(count, scoring, *arrays), arrays


def _backward(count: int, scoring: str, arrays: tuple[Any, ...], gradients: Chosen) -> tuple[Array | None, ...]:
    def routing_weights(x: Hidden, weight: Weight) -> Array:
        return xla.choose_experts(x, weight, arrays[2], arrays[3], arrays[4], count, scoring)[1]

    return *jax.vjp(routing_weights, *arrays[:2])[1](gradients[1]), None, None, None


_on_kernel.defvjp(_forward, _backward)


def _sample(choice: Choice, experts: int, hidden: int, count: int, scoring: str, biased: bool, tokens: int) -> Chosen:
    """Every sum is exact, so both versions rank alike, ties included. The bias lifts some experts over all others."""
    x, weight = whole_numbers(0, (tokens, hidden), "float32"), whole_numbers(1, (experts, hidden), "float32") / 64
    bias = (np.arange(experts) % (experts - 3) == 1).astype(np.float32) if biased else None
    arrays = x, weight, bias, np.array([3], np.int32), (np.arange(tokens) % 5 != 4).astype(np.int32)
    return jax.jit(implementation(choice).choose_experts, static_argnums=(5, 6))(*arrays, count, scoring)
