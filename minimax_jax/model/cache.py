"""What the layers remember between steps: KV pages for softmax layers, and a pool of states for lightning layers."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from convert.config.model import Mixer, ModelConfig
from minimax_jax.model.sharding import BY_GROUP, partition, ways
from pallas_kernels.attention.pages import FP8_FORMATS, PAGE_SIZE, KVPages, empty_pages
from pallas_kernels.dispatch import is_host

StatePool = Float32[Array, "slots heads dim dim"]
LayerCache = KVPages | StatePool
LayerCaches = tuple[LayerCache, ...]


class Uncommitted(NamedTuple):
    """What verifying leaves in place of a pool: that pool as it was, and the keys and values that it may yet gain."""

    pool: StatePool | None
    keys: Float[Array, "rows width heads dim"]
    values: Float[Array, "rows width heads dim"]


_BY_KV_HEAD: Any = partition(("batch", "kv_heads"))
# Every device of a group needs all of the index keys.
_PAGES = KVPages(_BY_KV_HEAD, _BY_KV_HEAD, _BY_KV_HEAD, _BY_KV_HEAD, index_keys=BY_GROUP)  # type: ignore[arg-type]
CACHE_SPECS = {"lightning": partition(("batch", "heads")), "softmax": _PAGES, "sparse": _PAGES}
_BY_HEAD: Any = partition(("batch", None, "heads"))
UNCOMMITTED_SPECS = Uncommitted(CACHE_SPECS["lightning"], _BY_HEAD, _BY_HEAD)  # type: ignore[arg-type]


Count = TypeVar("Count", int, Array)


def pages_for(tokens: Count) -> Count:
    return -(-tokens // PAGE_SIZE)


def describe_caches(
    config: ModelConfig, mesh: Mesh, dtype: DTypeLike, kv_dtype: DTypeLike, *, pages: int, slots: int
) -> LayerCaches:
    """The shape, dtype and sharding of every layer's cache, for a model in `dtype`. The counts are each group's.

    States are float32 whatever `kv_dtype` is. Beside FP8 pages, index keys have 16 bits.
    """
    index_dtype, pages, slots = kv_dtype, pages * ways(mesh, "batch"), slots * ways(mesh, "batch")
    if kv_dtype in FP8_FORMATS:
        index_dtype = jnp.float16 if dtype == jnp.float16 else jnp.bfloat16

    def empty(mixer: Mixer) -> LayerCache:
        if mixer == "lightning":
            return jnp.zeros((slots, config.num_heads, config.head_dim, config.head_dim), jnp.float32)
        index_dim = config.sparse.index_dim if config.sparse and mixer == "sparse" else 0
        return empty_pages(
            pages, config.num_kv_heads, config.head_dim, kv_dtype, index_dim=index_dim, index_dtype=index_dtype
        )

    def place(spec: PartitionSpec, array: Any) -> Any:
        return None if array is None else array.update(sharding=NamedSharding(mesh, spec))

    kinds = {mixer: jax.eval_shape(functools.partial(empty, mixer)) for mixer in set(config.mixers)}
    return tuple(jax.tree.map(place, CACHE_SPECS[mixer], kinds[mixer]) for mixer in config.mixers)


def allocate(described: Any) -> Any:
    """Zeros for a tree of described arrays. Each device writes its own part in place, and holds nothing else."""
    return jax.tree.map(lambda array: _zeros(array.sharding)(array.shape, array.dtype), described)


def reserve(described: Any) -> Any:
    """Arrays that may hold anything. A CPU leaves them untouched, so that they take memory only as they are used."""

    untouched = functools.cache(_untouched)

    def make(array: Any) -> Array:
        return untouched(array)() if is_host(array.sharding.mesh) and array.size else allocate(array)

    return jax.tree.map(make, described)


@functools.cache
def _zeros(placed: NamedSharding) -> Callable[[tuple[int, ...], DTypeLike], Array]:
    return jax.jit(lambda shape, dtype: jnp.zeros(shape, dtype), static_argnums=(0, 1), out_shardings=placed)


def _untouched(array: Any) -> Callable[[], Array]:
    mesh, spec = array.sharding.mesh, array.sharding.spec
    part = buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(array.sharding.shard_shape(array.shape), array.dtype))
    return jax.jit(
        jax.shard_map(part, mesh=mesh, in_specs=(), out_specs=spec, check_vma=False), out_shardings=array.sharding
    )


def bytes_per_device(tree: Any) -> int:
    """The memory that a tree of arrays, real or described, takes on each device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
