"""Choosing experts in plain XLA, in float32."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from pallas_kernels.dispatch import Kernels
from pallas_kernels.matmul import linear

Hidden = Float32[Array, "tokens hidden"]
Weight = Float32[Array, "experts hidden"]
Chosen = tuple[Int32[Array, "tokens chosen"], Float32[Array, "tokens chosen"]]


def expert_scores(
    x: Hidden, weight: Weight, scoring: str, kernels: Kernels = "xla"
) -> Float32[Array, "tokens experts"]:
    logits = linear(x, weight, kernels=kernels)
    return jax.nn.softmax(logits) if scoring == "softmax" else jax.nn.sigmoid(logits)


def choose_experts(
    x: Hidden,
    weight: Weight,
    bias: Array | None,
    first: Array,
    live: Array,
    count: int,
    scoring: str,
    kernels: Kernels = "xla",
) -> Chosen:
    """`kernels` is for the product alone."""
    scores = expert_scores(x, weight, scoring, kernels)
    _, chosen = lax.top_k(scores if bias is None else scores + bias, count)
    weights = jnp.take_along_axis(scores, chosen, axis=-1)
    return jnp.where(live[:, None] > 0, chosen - first, -1), weights / weights.sum(-1, keepdims=True)
