"""Rotary position embedding over the first channels of each head."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int


def rotate(
    x: Float32[Array, "tokens heads dim"], positions: Int[Array, " tokens"], rotary_dim: int, theta: float
) -> Float32[Array, "tokens heads dim"]:
    """Turn channel i with channel i + rotary_dim / 2, by the angle position * theta^(-2i / rotary_dim)."""
    frequencies = (theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)).astype(np.float32)
    angles = positions.astype(jnp.float32)[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second, rest = jnp.split(x, [rotary_dim // 2, rotary_dim], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
