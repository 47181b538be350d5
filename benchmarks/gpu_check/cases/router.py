"""The router. Its size is the same on every device."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from benchmarks.gpu_check.case import Case
from pallas_kernels.common.random_steps import whole_numbers
from pallas_kernels.router import choose_experts

_SIZES = {"M1": (6144, 32, 2), "M2": (3072, 256, 8), "M3": (6144, 128, 4), "tiny": (768, 16, 2)}


def tiny() -> list[Case]:
    return [_case("tiny", 2, "sigmoid"), _case("tiny", 1, "softmax")]


def released() -> list[Case]:
    return [_case("M2", 2048, "sigmoid")]


def shards() -> list[Case]:
    return [_case("M1", 64, "softmax"), _case("M2", 8, "sigmoid"), _case("M3", 64, "sigmoid")]


def _case(model: str, tokens: int, scoring: Literal["softmax", "sigmoid"]) -> Case:
    hidden, experts, chosen = _SIZES[model]

    def arguments() -> tuple[Any, ...]:
        """Every sum is exact, so both versions rank the experts alike."""
        x, weight = whole_numbers(0, (tokens, hidden), "float32"), whole_numbers(1, (experts, hidden), "float32") / 256
        return x, weight, jnp.arange(experts) % 2.0 if scoring == "sigmoid" else None

    def function(*arrays: jax.Array, kernels: Any) -> Any:
        return choose_experts(*arrays, chosen, scoring, kernels=kernels)

    return Case(
        name=f"router: {model}, {tokens:,} tokens, {scoring}",
        arguments=arguments,
        function=function,
        bytes=4 * hidden * (tokens + experts),
        flops=0,
    )
