"""How much cache fits beside the weights, worked out before any weight is read."""

import logging
import numbers
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from minimax_jax.cache import bytes_per_device, describe_caches, pages_for
from minimax_jax.dtypes import cache_dtype
from minimax_jax.engine.steps import History, State
from minimax_jax.errors import InputError, check_integer
from minimax_jax.model.stack import MiniMax
from minimax_jax.runtime import format_bytes
from minimax_jax.sharding import sharding, ways
from pallas_kernels.attention.pages import PAGE_SIZE

logger = logging.getLogger(__name__)

CPU_KV_BYTES = 2 * 2**30
"""The default limit on KV pages in host memory, shared by all CPU devices."""
UNSTATED_CONTEXT = 2**20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The options of `LLM` that decide the engine's size."""

    kv_cache_dtype: DTypeLike
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    gpu_memory_utilization: float
    kv_cache_memory_bytes: int | None

    def __post_init__(self) -> None:
        cache_dtype(self.kv_cache_dtype, auto=jnp.float32)
        check_integer("max_num_seqs", self.max_num_seqs, least=1)
        check_integer("max_num_batched_tokens", self.max_num_batched_tokens, least=1)
        for name in ("max_model_len", "kv_cache_memory_bytes"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least=1)
        share = self.gpu_memory_utilization
        if not isinstance(share, numbers.Real) or not 0 < share <= 1:
            raise InputError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}.")


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """What the engine holds."""

    kv_dtype: jnp.dtype
    pages: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int


def describe_state(model: MiniMax, kv_dtype: DTypeLike, *, pages: int, slots: int) -> State:
    shape, everywhere = (slots, model.config.vocab_size), sharding(model.mesh)
    tables: list[Any] = [jax.ShapeDtypeStruct(shape, dtype, sharding=everywhere) for dtype in (jnp.bool_, jnp.int32)]
    return State(
        describe_caches(model.config, model.mesh, model.dtype, kv_dtype, pages=pages, slots=slots), History(*tables)
    )


def usable_memory(model: MiniMax, utilization: float, pool_fraction: float) -> int | None:
    """The bytes that the engine may take on each GPU, or None on a CPU, which reports no limit."""
    reports = [device.memory_stats() for device in model.mesh.local_devices]
    if not all(report and report.get("bytes_limit") for report in reports):
        return None
    share = min(utilization / pool_fraction, 1)
    return min(int(report["bytes_limit"] * share) - report["bytes_in_use"] for report in reports)


def fit(model: MiniMax, limits: Limits, memory: int | None) -> Capacity:
    """Size the cache of a described model for devices with `memory` bytes each, or refuse."""
    claimed, slots = model.config.max_positions, limits.max_num_seqs
    if claimed and limits.max_model_len and limits.max_model_len > claimed:
        raise InputError(f"max_model_len is {limits.max_model_len}, but the model's context ends at {claimed} tokens.")
    longest = limits.max_model_len or claimed or UNSTATED_CONTEXT
    kv_dtype = cache_dtype(limits.kv_cache_dtype, model.dtype, model.mesh.devices.flat[0])
    state_bytes = bytes_per_device(describe_state(model, kv_dtype, pages=0, slots=slots))
    page_bytes = bytes_per_device(describe_state(model, kv_dtype, pages=1, slots=0))

    budget = limits.kv_cache_memory_bytes
    if memory is None:
        budget = budget or CPU_KV_BYTES // model.mesh.size
    else:
        weights, scratch = bytes_per_device(model), _scratch_bytes(model, limits)
        left = memory - weights - state_bytes - scratch
        if left < (budget or page_bytes):
            raise InputError(
                f"The model does not fit: each device has {format_bytes(memory)} to use, and needs "
                f"{format_bytes(weights)} for weights, {format_bytes(state_bytes)} for the states of {slots} "
                f"sequences, {format_bytes(scratch)} for activations and {format_bytes(budget or page_bytes)} for KV "
                "pages. Use more devices, raise gpu_memory_utilization, or lower max_num_seqs."
            )
        budget = budget or left

    pages = slots * pages_for(longest)
    if page_bytes:
        pages = min(pages, budget // page_bytes)
    if pages * PAGE_SIZE < (needed := limits.max_model_len or 1):
        option = "gpu_memory_utilization" if memory and not limits.kv_cache_memory_bytes else "kv_cache_memory_bytes"
        raise InputError(
            f"A context of {needed} tokens needs {format_bytes(pages_for(needed) * page_bytes)} of KV cache a device, "
            f"but there is {format_bytes(budget)}, which holds {pages * PAGE_SIZE} tokens. Lower max_model_len, or "
            f"raise {option}."
        )
    return Capacity(
        kv_dtype=kv_dtype,
        pages=pages,
        max_model_len=min(longest, pages * PAGE_SIZE),
        max_num_seqs=slots,
        max_num_batched_tokens=limits.max_num_batched_tokens,
    )


def log_capacity(model: MiniMax, capacity: Capacity, utilization: float, pool_fraction: float) -> None:
    if pool_fraction < utilization and model.mesh.devices.flat[0].platform != "cpu":
        logger.warning(
            "JAX's pool holds only %g of each GPU, less than gpu_memory_utilization=%g. Create the LLM before any "
            "other use of JAX, or set XLA_PYTHON_CLIENT_MEM_FRACTION=%g.",
            pool_fraction,
            utilization,
            utilization,
        )
    logger.info(
        "max_model_len=%d. Each device has a %s KV cache of %d tokens at %d bytes a token, "
        "and %s of state for %d sequence(s)",
        capacity.max_model_len,
        capacity.kv_dtype,
        capacity.pages * PAGE_SIZE,
        bytes_per_device(describe_state(model, capacity.kv_dtype, pages=1, slots=0)) // PAGE_SIZE,
        format_bytes(bytes_per_device(describe_state(model, capacity.kv_dtype, pages=0, slots=capacity.max_num_seqs))),
        capacity.max_num_seqs,
    )


def _scratch_bytes(model: MiniMax, limits: Limits) -> int:
    """A generous estimate of a step's temporaries: its widest activations, its logits, and room to spare."""
    config = model.config
    mixer = 8 * config.num_heads * config.head_dim // model.mesh.size
    experts = (
        4 * config.experts_per_token * (config.hidden_size + config.expert_width // ways(model.mesh, "expert_width"))
    )
    activations = limits.max_num_batched_tokens * (
        4 * config.hidden_size + max(mixer, experts, 4 * config.dense_width // model.mesh.size)
    )
    return 4 * (activations + 8 * limits.max_num_seqs * config.vocab_size) + 2**29
