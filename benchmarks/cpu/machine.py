"""What this CPU can do at best, and how much of that a model needs."""

import collections
import math
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from convert.config.model import ModelConfig
from convert.tensors.names import is_stacked
from convert.tensors.table import expected_tensors


class Limits(NamedTuple):
    bytes_per_second: float
    flops: float


class Ticks(NamedTuple):
    """CPU time since boot: what ran, and what was ready to run while a virtual machine's host ran something else."""

    busy: int
    stolen: int

    def stolen_since(self, earlier: "Ticks") -> float:
        busy, stolen = self.busy - earlier.busy, self.stolen - earlier.stolen
        return stolen / max(busy + stolen, 1)


def read_ticks(stat: Path = Path("/proc/stat")) -> Ticks:
    user, nice, system, _idle, _waiting, interrupts, soft_interrupts, stolen = map(int, stat.read_text().split()[1:9])
    return Ticks(user + nice + system + interrupts + soft_interrupts, stolen)


def describe() -> str:
    name, *_ = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["an unnamed CPU"]
    return f"{len(os.sched_getaffinity(0))} cores of {name}"


def measure_limits() -> Limits:
    """The fastest of several sums over 256 MB, and of several float32 products in XLA and in NumPy."""

    def fastest(call: Callable[[], Any]) -> float:
        times = []
        for _ in range(8):
            began = time.perf_counter()
            jax.block_until_ready(call())
            times.append(time.perf_counter() - began)
        return min(times)

    large, square = jnp.ones((2**14, 2**12)), np.ones((1024, 1024), np.float32)
    on_device = jnp.asarray(square)
    product = min(fastest(lambda: square @ square), fastest(lambda: on_device @ on_device))
    return Limits(large.nbytes / fastest(lambda: large.sum(1)), 2 * len(square) ** 3 / product)


def _attended(config: ModelConfig, mixer: str, context: int) -> int:
    budget = config.sparse.top_blocks * config.sparse.block_size if config.sparse and mixer == "sparse" else context
    return min(context, budget)


def prefill_flops(config: ModelConfig, length: int) -> float:
    """A token's share of a prompt's matrix products, without padding or anything that the causal mask hides.

    The last layer's routed experts and softmax attention are left out too, since they run for one token only.
    """
    share, last = config.experts_per_token / config.num_experts, f"layers.{config.num_layers - 1}."
    layers = {name: spec for name, spec in expected_tensors(config).items() if name.startswith("layers.")}
    layers = {name: spec for name, spec in layers.items() if not (name.startswith(last) and is_stacked(name))}
    total = 2 * sum(math.prod(spec.shape) * (share if is_stacked(name) else 1) for name, spec in layers.items())
    for mixer in config.mixers if config.mixers[-1] == "lightning" else config.mixers[:-1]:
        keys = np.mean([_attended(config, mixer, context + 1) for context in range(length)])
        total += 4 * config.num_heads * config.head_dim * (config.head_dim if mixer == "lightning" else keys)
        if config.sparse and mixer == "sparse":
            total += config.num_kv_heads * config.sparse.index_dim * length
    return float(total)


def decode_bytes(config: ModelConfig, context: int, batch: int) -> dict[str, float]:
    """What each op of a step must read, if routing is uniform."""
    share, read = 1 - (1 - config.experts_per_token / config.num_experts) ** batch, collections.defaultdict(float)
    tensors = expected_tensors(config)
    for name, spec in tensors.items():
        if name.startswith("layers."):
            op = "projections" if "self_attn" in name else "router" if "moe.gate" in name else "mlp"
            read[op] += spec.nbytes * (share if is_stacked(name) else 1)
    read["lm_head"] = tensors["embed_tokens.weight"].nbytes
    for mixer in config.mixers:
        if mixer == "lightning":
            read["mixer"] += batch * 4 * config.num_heads * config.head_dim**2
        else:
            read["mixer"] += batch * 4 * config.num_kv_heads * config.head_dim * _attended(config, mixer, context)
        if config.sparse and mixer == "sparse":
            read["mixer"] += batch * 2 * config.sparse.index_dim * context
    return read
