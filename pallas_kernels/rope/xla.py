"""The QK norm and RoPE in plain XLA, in float32."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.attention.pages import KVPages, write_pages

Projected = Float32[Array, "tokens features"]
Heads = Float[Array, "tokens heads dim"]
Weight = Float32[Array, " features"] | None


class HeadLayout(NamedTuple):
    """The features are q, k and v, and then in a sparse layer an index query for each KV head and one index key."""

    heads: int
    kv_heads: int
    dim: int
    index_dim: int
    """0 if the layer is not sparse."""
    rotary_dim: int
    theta: float
    eps: float
    offset: float
    """What is added to a norm's weights."""
    dtype: str
    """Of the queries."""
    shards: int = 1
    """The devices whose `Norms.squares` have been added up."""

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The heads of each part, and their width."""
        index = [(self.kv_heads, self.index_dim), (1, self.index_dim)] * bool(self.index_dim)
        return [(self.heads, self.dim), (self.kv_heads, self.dim), (self.kv_heads, self.dim), *index]


class Norms(NamedTuple):
    """Each head has its own statistic, and a norm's weights are as long as a head.

    But given each head's sum of `squares`, one statistic spans all of q and another all of k, and so do the weights. A
    KV head that several devices hold is counted as often as every other, so the mean is still the whole's.
    """

    q: Weight = None
    k: Weight = None
    index_q: Weight = None
    index_k: Weight = None
    squares: Float32[Array, "tokens all_heads"] | None = None

    @property
    def weights(self) -> list[Weight]:
        """For each part."""
        return [self.q, self.k, None, self.index_q, self.index_k]


def rotate_heads(
    projected: Projected, positions: Int[Array, " tokens"], norms: Norms, layout: HeadLayout
) -> list[Heads]:
    """Each part by head, and all but v normed and rotated."""
    edges, parts = np.cumsum([heads * dim for heads, dim in layout.shapes]), []
    for index, x in enumerate(jnp.split(projected, edges[:-1].tolist(), axis=1)):
        x, weight = x.reshape(len(x), *layout.shapes[index]), norms.weights[index]
        if weight is not None:
            mean_square = jnp.mean(x * x, -1, keepdims=True)
            if norms.squares is not None and index < 2:
                own = norms.squares[:, index * layout.heads :][:, : x.shape[1]]
                mean_square = own.mean(-1)[:, None, None] / (layout.dim * layout.shards)
            x = x * lax.rsqrt(mean_square + layout.eps) * (layout.offset + weight.reshape(-1, x.shape[-1]))
        parts.append(x if index == 2 else rotate(x, positions, layout.rotary_dim, layout.theta))
    return parts


def rotate_and_cache(
    projected: Projected, cache: KVPages, pages: Array, positions: Array, norms: Norms, layout: HeadLayout
) -> tuple[list[Heads], KVPages]:
    q, k, v, *index = rotate_heads(projected, positions, norms, layout)
    return [x.astype(layout.dtype) for x in (q, *index[:1])], write_pages(cache, k, v, pages, positions, *index[1:])


def rotate(x: Heads, positions: Int[Array, " tokens"], rotary_dim: int, theta: float) -> Heads:
    """Turn channel i with channel i + rotary_dim / 2."""
    turned = angles(positions, rotary_dim, theta)[:, None]
    cos, sin = jnp.cos(turned), jnp.sin(turned)
    first, second, rest = jnp.split(x, [rotary_dim // 2, rotary_dim], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def angles(positions: Int[Array, " tokens"], rotary_dim: int, theta: float) -> Float32[Array, "tokens rotary_dim/2"]:
    """position * theta^(-2i / rotary_dim)."""
    frequencies = (theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)).astype(np.float32)
    return positions.astype(jnp.float32)[:, None] * frequencies
