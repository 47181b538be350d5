"""Mistakes that other ports have made, each planted in the model for the length of a `with` block."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array, lax

from minimax_jax.model import stack
from minimax_jax.model.layers import lightning, moe
from pallas_kernels.attention import pages
from pallas_kernels.rope import xla as rope

Fault = AbstractContextManager[None]


@contextlib.contextmanager
def planted(owner: object, replacements: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace functions of a module or class. Each replacement is passed the original first."""

    def wrap(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **options: replacement(original, *args, **options)

    wrapped = {name: wrap(getattr(owner, name), replacement) for name, replacement in replacements.items()}
    # JAX would otherwise go on using what it traced before.
    jax.clear_caches()
    try:
        with mock.patch.multiple(owner, **wrapped):
            yield
    finally:
        jax.clear_caches()


def to_bfloat16(x: Any) -> Array:
    """Rounded, but still float32, so that no dtype gives it away. XLA may drop a pair of casts, but not this."""
    return lax.reduce_precision(jnp.asarray(x, jnp.float32), exponent_bits=8, mantissa_bits=7)


def bfloat16_decay() -> Fault:
    """Only decoding multiplies by the same rounded factor again and again."""

    def decode(original: Any, projected: Array, slopes: Array, *rest: Any, **options: Any) -> Any:
        return original(projected, -jnp.log(to_bfloat16(jnp.exp(-slopes))), *rest, **options)

    return planted(lightning, {"activate_and_decode": decode})


def bfloat16_state() -> Fault:
    def step(original: Any, *args: Array, **options: Any) -> tuple[Array, ...]:
        out, pool, *squares = original(*args, **options)
        return out, to_bfloat16(pool), *squares

    return planted(lightning, {"activate_and_decode": step, "lightning_prefill": step})


def bfloat16_logits() -> Fault:
    return planted(stack, {"unembed": lambda original, *args: to_bfloat16(original(*args))})


def bfloat16_router() -> Fault:
    """Its input, weights and bias, as when the whole model is cast."""

    def route(original: Any, router: moe.Router, h: Array, bias: Any, **numbering: Any) -> Any:
        return original(*jax.tree.map(to_bfloat16, (router, h, bias)), **numbering)

    return planted(moe.Router, {"__call__": route})


def fnuz_read_as_fn() -> Fault:
    """It shows with an e4m3fnuz cache, whose every number then doubles, and whose largest becomes NaN."""

    def gather(original: Any, *args: Any) -> Array:
        found = original(*args)
        return lax.bitcast_convert_type(found, jnp.float8_e4m3fn) if found.dtype == jnp.float8_e4m3fnuz else found

    return planted(pages, {"gather": gather})


def full_head_rope() -> Fault:
    def rotate(original: Any, x: Array, positions: Array, _rotary_dim: int, theta: float) -> Array:
        return original(x, positions, x.shape[-1], theta)

    return planted(rope, {"rotate": rotate})
