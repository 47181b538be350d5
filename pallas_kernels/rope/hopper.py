"""The QK norm, RoPE, quantizing and the cache write in one kernel.

One block     one head of one token, a channel to a thread
Shared        that head, with room on either side, from which each thread reads its partner in the rotation
Registers     one value

XLA works out the cosines and sines, once for all layers.

Why it is safe: there is no asynchronous copy, and Mosaic synchronises the warpgroup round the one store to shared
memory. The room on either side is read but never selected. Tokens have distinct places in the cache, so blocks cannot
race, and a page is checked before it is written.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Int32

from pallas_kernels.attention.pages import LEAST_SCALE, PAGE_SIZE, KVPages
from pallas_kernels.attention.tiles import HEAD_DIM
from pallas_kernels.common.mosaic import Interpret, Ref, kernel
from pallas_kernels.dispatch import launcher
from pallas_kernels.rope.xla import HeadLayout, Heads, Norms, Projected, angles

Head = Float32[Array, " dim"]


def rotate_and_cache(
    projected: Projected, cache: KVPages, pages: Array, positions: Array, norms: Norms, layout: HeadLayout
) -> tuple[list[Heads], KVPages]:
    turned, rest = angles(positions, layout.rotary_dim, layout.theta), ((0, 0), (0, HEAD_DIM - layout.rotary_dim))
    cos = jnp.pad(jnp.tile(jnp.cos(turned), 2), rest, constant_values=1)
    sin = jnp.pad(jnp.concatenate([-jnp.sin(turned), jnp.sin(turned)], axis=1), rest)
    return launcher(functools.partial(_launch, layout))(projected, cache, pages, positions, norms, cos, sin)


def _launch(
    layout: HeadLayout, projected: Projected, cache: KVPages, *rest: Any, interpret: Interpret
) -> tuple[list[Heads], KVPages]:
    tokens, shapes, refs = len(projected), layout.shapes, jax.tree.map(jax.new_ref, cache)
    out = [jax.ShapeDtypeStruct((tokens, *shape), layout.dtype) for shape in shapes[::3]]
    grid = {"token": tokens, "head": projected.shape[1] // HEAD_DIM}
    padded = plgpu.SMEM((HEAD_DIM + layout.rotary_dim,), jnp.float32)
    body = functools.partial(_body, layout)
    launch = kernel(body, interpret, grid, out, padded, compiler_params=None, kernel_name="rotate_and_cache")
    return list(launch(projected, refs, *rest)), jax.tree.map(jax.freeze, refs)


def _body(
    layout: HeadLayout,
    projected: Float32[Ref, "tokens features"],
    cache: Any,
    pages: Int32[Ref, " tokens"],
    positions: Int32[Ref, " tokens"],
    norms: Any,
    cos: Float32[Ref, "tokens dim"],
    sin: Float32[Ref, "tokens dim"],
    *rest: Ref,
) -> None:
    (*queries, padded), token, head = rest, lax.axis_index("token"), lax.axis_index("head")
    page, place, half = pages[token], positions[token] & (PAGE_SIZE - 1), layout.rotary_dim // 2

    def normed(x: Head, part: int, index: Array) -> Head:
        if (weight := norms.weights[part]) is None:
            return x
        if whole := norms.squares is not None and part < 2:
            heads = range(part * layout.heads, layout.heads + part * layout.kv_heads)
            mean_square = sum(norms.squares[token, each] for each in heads) / (len(heads) * HEAD_DIM * layout.shards)
        else:
            mean_square = (x * x).sum() / HEAD_DIM
        own = weight[pl.ds(index * HEAD_DIM if whole else 0, HEAD_DIM)]
        return x * lax.rsqrt(mean_square + layout.eps) * (layout.offset + own)

    def rotated(x: Head) -> Head:
        padded[pl.ds(half, HEAD_DIM)] = x
        later, earlier = padded[pl.ds(2 * half, HEAD_DIM)], padded[pl.ds(0, HEAD_DIM)]
        channel = plgpu.broadcasted_iota(jnp.int32, x.shape, 0, layout=plgpu.Layout.WG_STRIDED(x.shape, vec_size=1))
        partner = jnp.where(channel < half, later, jnp.where(channel < 2 * half, earlier, 0))
        return x * cos[token] + partner * sin[token]

    def store(x: Head, index: Array, stored: Ref, scales: Ref | None) -> None:
        @pl.when((page >= 0) & (page < stored.shape[0]))
        def _() -> None:
            values = x
            if scales is not None:
                limit = float(jnp.finfo(stored.dtype).max)
                scales[page, index, place] = scale = jnp.maximum(jnp.abs(x).max() / limit, LEAST_SCALE)
                values = jnp.clip(x / scale, -limit, limit)
            stored[page, index, place] = values.astype(stored.dtype)

    def finish(part: int, index: Array) -> None:
        x = projected[token, pl.ds(head * HEAD_DIM, HEAD_DIM)]
        x = x if part == 2 else rotated(normed(x, part, index))
        if part % 3 == 0:
            queries[part // 3][token, index] = x.astype(layout.dtype)
        else:
            places = {1: (cache.keys, cache.key_scales), 2: (cache.values, cache.value_scales)}
            store(x, index, *places.get(part, (cache.index_keys, None)))

    first = 0
    for part, (count, _) in enumerate(layout.shapes):
        pl.when((head >= first) & (head < first + count))(functools.partial(finish, part, head - first))
        first += count
