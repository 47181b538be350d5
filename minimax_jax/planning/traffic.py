"""The least that a decode step must move through each device's memory."""

from minimax_jax.engine.sizing import Capacity
from minimax_jax.model.cache import bytes_per_device, describe_caches
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import named_weights
from pallas_kernels.attention import PAGE_SIZE, KVPages


def decode_bytes(model: MiniMax, capacity: Capacity, batch: int, context: int) -> int:
    return round(_weights_read(model, batch) + batch * _cache_traffic(model, capacity, context))


def _weights_read(model: MiniMax, batch: int) -> float:
    """With tokens routed at random, and the chosen experts spread evenly over the devices."""
    config = model.config
    chosen = 1 - (1 - config.experts_per_token / config.num_experts) ** batch

    def share(name: str) -> float:
        if name == "embed_tokens.weight" and model.lm_head is not None:
            return 0
        return chosen if ".experts." in name else 1

    return sum(share(name) * bytes_per_device(weight) for name, weight in named_weights(model).items())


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
