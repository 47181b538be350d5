"""M3's vision tower, and the projectors that turn each 2x2 of its patches into one token's embedding.

It takes one segment at a time, an image or a few frames, padded to a bucket. Its loops stop at the true length, so
padding costs next to nothing, and only attention sees more than a tile of patches at once. No gradient trains it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Float32, Int32, UInt8

from convert.config.model import VisionConfig
from minimax_jax.model.collectives import dtype_of_sums, sum_over_group
from minimax_jax.model.sharding import REPLICATED, ways
from minimax_jax.model.weights import Blueprint, Frozen, per_device
from pallas_kernels.attention import encoder_attention
from pallas_kernels.dispatch import with_cpu_form
from pallas_kernels.matmul import linear

PATCH_VALUES, PATCHES_A_TOKEN = 3 * 2 * 14 * 14, 4
BUCKETS = (256, 1024, 4096, 16384, 65536)
"""Of patches. The last is an image of 3584 by 3584 pixels."""
_MEAN, _DEVIATION = np.float32([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])

Patches = Float32[Array, "patches hidden"]
Positions = Int32[Array, "patches 3"]
"""Each patch's time, row and column."""
Count = Int32[Array, ""]
Tree = TypeVar("Tree")


class Dense(nnx.Module):
    """With a bias. `split` is "out" or "in" if the devices share that axis, and then `in` sums over them."""

    def __init__(self, blueprint: Blueprint, split: str | None) -> None:
        self.dtype, self.sums = blueprint.dtype, split == "in"
        axes = tuple("mlp_width" if split == side else None for side in ("out", "in"))
        self.weight = blueprint.declare("weight", axes, blueprint.dtype, Frozen)
        self.bias = blueprint.declare("bias", axes[:1], jnp.float32, Frozen)

    def __call__(self, x: Float[Array, "rows in"]) -> Float32[Array, "rows out"]:
        out = linear(x.astype(self.dtype), self.weight[...])
        return (sum_over_group(out.astype(dtype_of_sums(self.dtype))) if self.sums else out) + self.bias[...]


class LayerNorm(nnx.Module):
    def __init__(self, blueprint: Blueprint, config: VisionConfig) -> None:
        self.weight, self.bias = (blueprint.declare(name, (None,), jnp.float32, Frozen) for name in ("weight", "bias"))
        self.eps = config.norm_eps

    def __call__(self, x: Patches) -> Patches:
        x -= x.mean(-1, keepdims=True)
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.eps) * self.weight[...] + self.bias[...]


class GeluMLP(nnx.Module):
    def __init__(self, blueprint: Blueprint, first: str, second: str) -> None:
        self.names, self.dtype = (first, second), blueprint.dtype
        for name, side in zip(self.names, _sides(blueprint, blueprint[f"{first}.bias"].shape[0]), strict=True):
            setattr(self, name, Dense(blueprint / name, side))

    def __call__(self, x: Float32[Array, "rows in"]) -> Float32[Array, "rows out"]:
        first, second = (getattr(self, name) for name in self.names)
        h = first(x)
        return second(h * (1 + lax.erf(h * 0.5**0.5)) / 2)


class Attention(nnx.Module):
    def __init__(self, blueprint: Blueprint, config: VisionConfig) -> None:
        self.config, self.dtype, self.kernels = config, blueprint.dtype, blueprint.kernels
        outputs, inputs = _sides(blueprint, config.num_heads)
        self.q_proj, self.k_proj, self.v_proj = (Dense(blueprint / f"{name}_proj", outputs) for name in "qkv")
        self.out_proj = Dense(blueprint / "out_proj", inputs)

    def heads(self, h: Patches, positions: Positions) -> list[Float[Array, "heads patches dim"]]:
        dim = self.config.hidden_size // self.config.num_heads
        frequencies = np.float32(self.config.rope_theta ** -(np.arange(dim // 6) / (dim // 6)))
        angles = (positions[..., None] * frequencies).reshape(len(h), -1)
        # Without the barrier, XLA would work these out again for each head.
        (cos, sin), half = lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles))), angles.shape[1]

        def rotate(x: Array) -> Array:
            first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
            return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)

        q, k, v = (each(h).reshape(len(h), -1, dim).swapaxes(0, 1) for each in (self.q_proj, self.k_proj, self.v_proj))
        return [x.astype(self.dtype) for x in (rotate(q), rotate(k), v)]


class EncoderLayer(nnx.Module):
    def __init__(self, blueprint: Blueprint, config: VisionConfig) -> None:
        self.layer_norm1, self.layer_norm2 = (LayerNorm(blueprint / f"layer_norm{at}", config) for at in (1, 2))
        self.self_attn, self.mlp = Attention(blueprint / "self_attn", config), GeluMLP(blueprint / "mlp", "fc1", "fc2")

    def __call__(self, x: Patches, positions: Positions, count: Count) -> Patches:
        def heads(x: Patches, positions: Positions) -> list[Array]:
            return self.self_attn.heads(self.layer_norm1(x), positions)

        def finish(x: Patches, attended: Float32[Array, "heads patches dim"]) -> Patches:
            x += self.self_attn.out_proj(attended.swapaxes(0, 1).reshape(len(x), -1))
            return x + self.mlp(self.layer_norm2(x))

        q, k, v = _by_tiles(heads, count, x, positions)
        return _by_tiles(finish, count, x, encoder_attention(q, k, v, count, kernels=self.self_attn.kernels))


class PatchEmbedding(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.weight = blueprint.declare("weight", (None,) * 5, blueprint.dtype, Frozen)

    def __call__(self, pixels: UInt8[Array, "patches values"]) -> Patches:
        mean, deviation = (each.repeat(PATCH_VALUES // 3) for each in (_MEAN, _DEVIATION))
        weight = self.weight[...].reshape(-1, PATCH_VALUES)
        return linear(((pixels / 255 - mean) / deviation).astype(weight.dtype), weight)


class Vision(nnx.Module):
    def __init__(self, blueprint: Blueprint, config: VisionConfig) -> None:
        self.config, self.mesh, self.dtype = config, blueprint.mesh, blueprint.dtype
        tower = blueprint / "vision_tower.vision_model"
        layers = nnx.List(EncoderLayer(tower / f"encoder.layers.{at}", config) for at in range(config.num_layers))
        self.vision_tower: Any = nnx.Dict(
            vision_model=nnx.Dict(
                embeddings=nnx.Dict(patch_embedding=PatchEmbedding(tower / "embeddings.patch_embedding")),
                pre_layrnorm=LayerNorm(tower / "pre_layrnorm", config),
                encoder=nnx.Dict(layers=layers),
            )
        )
        self.multi_modal_projector = GeluMLP(blueprint / "multi_modal_projector", "linear_1", "linear_2")
        self.patch_merge_mlp = GeluMLP(blueprint / "patch_merge_mlp", "linear_1", "linear_2")

    def __call__(
        self,
        pixels: UInt8[ArrayLike, "patches values"],
        positions: Int32[ArrayLike, "patches 3"],
        count: Int32[ArrayLike, ""],
        *,
        run: Any = lambda step, *rest: step(*rest),
    ) -> Float[Array, "patches/4 text_hidden"]:
        """The embeddings of a segment's first `count` patches, and then rows that mean nothing.

        All layers share one compiled program. `run` calls each jitted step with its arguments.
        """
        tower, mesh = self.vision_tower.vision_model, self.mesh
        x = run(_embed, (tower.embeddings.patch_embedding, tower.pre_layrnorm), pixels, count, mesh)
        for layer in tower.encoder.layers:
            x = run(_encode, layer, x, positions, count, mesh)
        return run(_project, (self.multi_modal_projector, self.patch_merge_mlp), x, count, mesh)


def bucket_for(patches: int) -> int:
    return next(size for size in BUCKETS if size >= patches)


def buckets_for(max_tokens: int) -> list[int]:
    """Those that a prompt of this length can need."""
    return [size for size in BUCKETS if size <= bucket_for(min(PATCHES_A_TOKEN * max_tokens, BUCKETS[-1]))]


def padding(size: int) -> tuple[Any, ...]:
    """The arguments of a segment that has no patches, in this bucket."""
    return np.zeros((size, PATCH_VALUES), np.uint8), np.zeros((size, 3), np.int32), np.array(0, np.int32)


@functools.partial(jax.jit, static_argnums=3)
def _embed(modules: tuple[PatchEmbedding, LayerNorm], pixels: Array, count: Count, mesh: Any) -> Patches:
    def local(modules: tuple[PatchEmbedding, LayerNorm], pixels: Array, count: Count) -> Patches:
        return _by_tiles(lambda pixels: modules[1](modules[0](pixels)), count, pixels)

    return _everywhere(local, mesh, modules, pixels, count)


@functools.partial(jax.jit, static_argnums=4, donate_argnums=1)
def _encode(layer: EncoderLayer, x: Patches, positions: Positions, count: Count, mesh: Any) -> Patches:
    return _everywhere(EncoderLayer.__call__, mesh, layer, x, positions, count)


@functools.partial(jax.jit, static_argnums=3)
def _project(modules: tuple[GeluMLP, GeluMLP], x: Patches, count: Count, mesh: Any) -> Array:
    def local(modules: tuple[GeluMLP, GeluMLP], x: Patches, count: Count) -> Array:
        each, merge = modules

        def tile(x: Patches) -> Array:
            return merge(each(x).reshape(len(x) // PATCHES_A_TOKEN, -1)).astype(merge.dtype)

        return _by_tiles(tile, count, x)

    return _everywhere(local, mesh, modules, x, count)


def _everywhere(function: Callable[..., Array], mesh: Any, modules: Any, *arrays: Array) -> Array:
    specs: tuple[PartitionSpec, ...] = (REPLICATED,) * len(arrays)
    return per_device(lax.stop_gradient(modules), mesh, function, specs, REPLICATED)(*arrays)


def _sides(blueprint: Blueprint, size: int) -> tuple[str | None, str | None]:
    """For a pair of products with so many heads or channels between them. If those do not divide, all do the whole."""
    devices = ways(blueprint.mesh, "mlp_width")
    return (None, None) if size % devices or devices == 1 else ("out", "in")


@with_cpu_form(lambda: (512, 256))
def _tile_sizes() -> tuple[int, ...]:
    """A tile reads all of the weights, so large ones come first. A CPU then saves padding with smaller ones."""
    return (2048,)


def _by_tiles(function: Callable[..., Tree], count: Count, *arrays: Array) -> Tree:
    """For a function that takes each patch by itself. Patches lie along the last axis but one."""
    patches = arrays[0].shape[-2]
    if patches <= _tile_sizes()[-1]:
        return function(*arrays)

    def step(size: int, index: Array, wholes: Tree) -> Tree:
        def put(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, index * part.shape[-2], part.ndim - 2)

        tile = (lax.dynamic_slice_in_dim(each, index * size, size, each.ndim - 2) for each in arrays)
        return jax.tree.map(put, wholes, function(*tile))

    wholes = jax.tree.map(lambda each: lax.empty(each.shape, each.dtype), jax.eval_shape(function, *arrays))
    done, end = jnp.zeros_like(count), count + -count % _tile_sizes()[-1]
    for size in _tile_sizes():
        wholes = lax.fori_loop(done // size, end // size, functools.partial(step, size), wholes)
        done = end // size * size
    return wholes
