"""What the layers remember between steps: KV pages for softmax layers, and a pool of states for lightning layers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from convert.config import ModelConfig
from minimax_jax.errors import check_choice
from minimax_jax.sharding import Axes, sharding
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages, storage_dtype

StatePool = Float32[Array, "slots heads dim dim"]
LayerCache = KVPages | StatePool
LayerCaches = tuple[LayerCache, ...]

CACHE_AXES: dict[str, Axes] = {"lightning": (None, "heads"), "softmax": (None, "kv_heads")}
FLOAT_DTYPES = ("bfloat16", "float16", "float32")


def resolve_dtype(name: str, value: DTypeLike, auto: DTypeLike) -> jnp.dtype:
    """The dtype that the option `name` asks for, given as a name or as a dtype."""
    spelled = jnp.dtype(value).name if isinstance(value, type | jnp.dtype) else value
    check_choice(name, spelled, ("auto", *FLOAT_DTYPES))
    return jnp.dtype(auto if spelled == "auto" else spelled)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def describe_caches(config: ModelConfig, mesh: Mesh, kv_dtype: DTypeLike, *, pages: int, slots: int) -> LayerCaches:
    """The shape, dtype and sharding of every layer's cache. The states are float32 whatever `kv_dtype` is."""

    def describe(mixer: str, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, CACHE_AXES[mixer]))

    pool = describe("lightning", (slots, config.num_heads, config.head_dim, config.head_dim), jnp.float32)
    kv = describe("softmax", (pages, config.num_kv_heads, PAGE_SIZE, config.head_dim), storage_dtype(kv_dtype))
    return tuple(pool if mixer == "lightning" else KVPages(kv, kv) for mixer in config.mixers)


def allocate(described: Any) -> Any:
    """Zeros for a tree of described arrays, each device making only its own part."""

    def zeros(array: jax.ShapeDtypeStruct) -> Array:
        # The constraint places the array under jit, where `device` alone is only a hint.
        return jax.lax.with_sharding_constraint(
            jnp.zeros(array.shape, array.dtype, device=array.sharding), array.sharding
        )

    return jax.tree.map(zeros, described)


def bytes_per_device(tree: Any) -> int:
    """The memory that a tree of arrays, real or described, takes on each device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
