"""The least that a decode step must move through each device's memory."""

from minimax_jax.engine.sizing import Capacity
from minimax_jax.model.cache import bytes_per_device, describe_caches
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.traffic import weights_read
from pallas_kernels.attention import PAGE_SIZE, KVPages


def decode_bytes(model: MiniMax, capacity: Capacity, batch: int, context: int) -> int:
    return round(weights_read(model)(batch) + batch * _cache_traffic(model, capacity, context))


def _cache_traffic(model: MiniMax, capacity: Capacity, context: int) -> int:
    """For one sequence. A state is read and written; a sparse layer reads every index key, and the chosen blocks."""
    config, total = model.config, 0
    for cache in describe_caches(config, model.mesh, model.dtype, capacity.kv_dtype, pages=1, slots=1):
        if not isinstance(cache, KVPages):
            total += 2 * bytes_per_device(cache)
            continue
        attended, index = context, bytes_per_device(cache.index_keys)
        if index and config.sparse:
            attended = min(context, config.sparse.top_blocks * config.sparse.block_size)
        total += (index * context + (bytes_per_device(cache) - index) * attended) // PAGE_SIZE
    return total
