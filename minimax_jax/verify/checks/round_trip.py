"""The check of the KV cache's format: known values go into it and come out again, on every device."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float32

from convert.config.model import Mixer
from minimax_jax.model.cache import LayerCaches
from minimax_jax.model.sharding import MESH_AXES, REPLICATED, ways
from minimax_jax.model.stack import MiniMax
from minimax_jax.verify.report import Check
from pallas_kernels.attention import KVPages, paged_decode, write_pages
from pallas_kernels.attention.pages import FP8_FORMATS, read_blocks
from pallas_kernels.sparse import sparse_attention

Rows = Float32[np.ndarray, "tokens kv_heads dim"]


def check_cache(model: MiniMax, caches: LayerCaches, asked: jnp.dtype) -> Check:
    """`caches` are those that a run left. The probe's pages are made in their image."""
    kinds = {model.config.mixers[layer]: each for layer, each in enumerate(caches) if isinstance(each, KVPages)}
    if not kinds:
        return Check.skipped("cache", "no layer keeps keys and values")
    like = next(iter(kinds.values()))
    stored = (like.keys, like.values, like.key_scales, like.value_scales)
    size = sum(array.size * array.dtype.itemsize for array in stored if array is not None) / (2 * like.keys.size)
    faults = [f"{asked} was asked for"] if like.dtype != asked else []
    faults = faults or [fault for mixer, each in kinds.items() for fault in _faults(model, mixer, each)]
    devices = "1 device" if model.mesh.size == 1 else f"each of {model.mesh.size} devices"
    outcome = faults[0] if faults else f"written and read byte for byte on {devices}"
    finding = f"{like.dtype}, {size:.3g} bytes a value; {outcome}"
    return Check.judged("cache", not faults, finding, dtype=like.dtype.name, bytes_per_value=size, faults=faults)


def _faults(model: MiniMax, mixer: Mixer, like: KVPages) -> list[str]:
    """The first fault on each device that has one."""
    dtype, config = like.dtype, model.config
    rows, scales = _known_rows(dtype, config.num_kv_heads // ways(model.mesh, "kv_heads"), config.head_dim)
    codes = rows.astype(dtype)
    bits = _bits(codes)
    probe = jax.shard_map(
        lambda x: jax.tree.map(lambda found: found[None], _write_and_read(model, mixer, like, x)),
        mesh=model.mesh,
        in_specs=REPLICATED,
        out_specs=PartitionSpec(MESH_AXES),
        check_vma=False,
    )
    written, read = jax.device_get(jax.jit(probe)(rows * scales))

    def faults_on(index: int) -> Iterator[str]:
        for what, found in written.items():
            for at in np.flatnonzero(_bits(found[index]) != bits)[:1]:
                stored = _bits(found[index]).flat[at]
                yield f"{what} of {rows.flat[at]:g} is written as {stored:#x}, not {bits.flat[at]:#x}"
        for what, found in read.items():
            values = found[index] / scales
            # An FP8 value has been through a float32 division and product, so it is matched to the nearest code.
            for at in np.flatnonzero(values.astype(dtype) != codes)[:1]:
                yield f"{what} reads {bits.flat[at]:#x} as {values.flat[at]:g}, not {float(codes.flat[at]):g}"

    firsts = {device: next(faults_on(index), None) for index, device in enumerate(model.mesh.devices.flat)}
    return [f"on {device}, {fault}" for device, fault in firsts.items() if fault]


def _known_rows(dtype: jnp.dtype, kv_heads: int, dim: int) -> tuple[Rows, Float32[np.ndarray, "tokens kv_heads 1"]]:
    """Values, and the power of two to multiply each row by. For an FP8 format they are all of its numbers."""
    random = np.random.RandomState(0)
    if dtype not in FP8_FORMATS:
        return random.randn(4, kv_heads, dim).astype(np.float32), np.ones((4, kv_heads, 1), np.float32)
    numbers = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    numbers = np.unique(numbers[np.isfinite(numbers)]) + 0.0  # Adding zero takes the sign off it.
    tokens = -(-len(numbers) // (kv_heads * (dim - 1)))
    # A row that ends in the format's largest number is stored with the scale that it was multiplied by.
    largest = np.full((tokens, kv_heads, 1), ml_dtypes.finfo(dtype).max, np.float32)
    rows = np.concatenate(
        [np.resize(np.roll(numbers, -np.searchsorted(numbers, 1)), (tokens, kv_heads, dim - 1)), largest], -1
    )
    return rows, (0.5 ** random.randint(0, 3, largest.shape)).astype(np.float32)


def _write_and_read(model: MiniMax, mixer: Mixer, like: KVPages, x: Array) -> tuple[dict[str, Array], dict[str, Array]]:
    """On one device: each token starts a page of its own, so attending from it gives back its value."""
    (tokens, kv_heads, dim), config = x.shape, model.config
    pages, zeros = jnp.arange(tokens, dtype=jnp.int32), jnp.zeros(tokens, jnp.int32)

    def blank(array: Array | None, heads: int = kv_heads) -> Array | None:
        return None if array is None else jnp.zeros((tokens, heads, *array.shape[2:]), array.dtype)

    cache = KVPages(*map(blank, like[:4]), index_keys=blank(like.index_keys, heads=1))  # type: ignore[arg-type, misc]
    index_k = None if like.index_keys is None else jnp.zeros((tokens, 1, like.index_keys.shape[-1]))
    cache = write_pages(cache, x, x, pages, zeros, index_k)

    q = jnp.zeros((tokens, config.num_heads // ways(model.mesh, "heads"), dim), model.dtype)
    if config.sparse and mixer == "sparse":
        blocks = jnp.full((tokens, kv_heads, config.sparse.top_blocks), -1).at[..., 0].set(0)
        spans, size = (pages, zeros + 1, zeros), config.sparse.block_size
        out = sparse_attention(q, cache, blocks, pages[:, None], *spans, block_size=size, kernels=model.kernels)
    else:
        out = paged_decode(q, cache, pages[:, None], zeros + 1, kernels=model.kernels)
    keys, _ = read_blocks(cache, (pages,), zeros[0], jnp.float32)
    written = {"a key": cache.keys[:, :, 0], "a value": cache.values[:, :, 0]}
    read = {"attention": out.reshape(tokens, kv_heads, -1, dim)[:, :, 0], "a key lookup": keys[:, :, 0, 0]}
    return written, read


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.dtype.itemsize}")
