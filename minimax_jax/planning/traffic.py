"""The least that a decode step must move through each device's memory, and between devices."""

import math

from minimax_jax.engine.sizing import Capacity
from minimax_jax.model.cache import bytes_per_device, describe_caches
from minimax_jax.model.collectives import dtype_of_sums
from minimax_jax.model.sharding import ways
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.traffic import weights_read
from minimax_jax.planning.gpus import GPU, NETWORK_BANDWIDTH, per_host
from pallas_kernels.attention import PAGE_SIZE, KVPages


def decode_bytes(model: MiniMax, capacity: Capacity, batch: int, context: int) -> int:
    return round(weights_read(model)(batch) + _rows(model, batch) * _cache_traffic(model, capacity, context))


def interconnect_seconds(model: MiniMax, gpu: GPU, batch: int) -> float:
    """For the hidden states' collectives alone, as rings with no latency."""
    config, groups, size = model.config, ways(model.mesh, "batch"), ways(model.mesh, "heads")
    hidden = _rows(model, batch) * config.hidden_size * dtype_of_sums(model.dtype).itemsize

    def gather(devices: int, total: int) -> float:
        """A reduce-scatter costs the same, and a sum is one of each."""
        hosts = math.ceil(devices / per_host(model.mesh.size))
        within = (devices - 1) / devices / (gpu.link_gigabytes_per_second * 10**9)
        return total * max(within, (hosts - 1) / devices / NETWORK_BANDWIDTH)

    among_groups = 2 * gather(model.mesh.size, groups * hidden) if groups > 1 else 0
    return config.num_layers * (4 * gather(size, hidden) + among_groups)


def _rows(model: MiniMax, batch: int) -> int:
    return math.ceil(batch / ways(model.mesh, "batch"))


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
