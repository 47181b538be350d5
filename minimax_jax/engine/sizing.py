"""How much cache fits beside the weights, worked out before any weight is read."""

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from minimax_jax.config.dtypes import cache_dtype
from minimax_jax.config.engine import Limits
from minimax_jax.config.sampling import MOST_BIASED
from minimax_jax.engine.speculation.proposer import Proposer
from minimax_jax.engine.worker.buckets import make_buckets
from minimax_jax.engine.worker.encoder import KEPT_TOKENS
from minimax_jax.engine.worker.steps import History, Latest, State
from minimax_jax.errors import InputError
from minimax_jax.model.cache import bytes_per_device, describe_caches, pages_for
from minimax_jax.model.sharding import sharding, ways
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.vision import BUCKETS, PATCH_VALUES
from minimax_jax.runtime import format_bytes
from pallas_kernels.attention.pages import PAGE_SIZE
from pallas_kernels.dispatch import is_host

logger = logging.getLogger(__name__)

CPU_KV_BYTES = 2 * 2**30
"""The default limit on KV pages in host memory, shared by all CPU devices."""
UNSTATED_CONTEXT = 2**20


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """What each group of an engine holds."""

    kv_dtype: jnp.dtype
    pages: int
    prefix_caching: bool
    snapshots: int
    """Lightning states kept for prefix caching. There are none if it is off, or if the model has no such state."""
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    routed_experts: bool = False
    """Whether its steps return them."""

    def granted(self, asked: Limits) -> Limits:
        return replace(asked, enable_prefix_caching=self.prefix_caching, max_model_len=self.max_model_len)


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The bytes that each device needs."""

    kv_dtype: jnp.dtype
    snapshots: int
    weights: int
    states: int
    """Lightning states, the page table and the sampler's tables for `max_num_seqs` sequences, and the snapshots."""
    activations: int
    page: int
    """One KV page in every layer."""

    @property
    def fixed(self) -> int:
        return self.weights + self.states + self.activations


class DoesNotFit(InputError):
    """The options are sound, but the memory is too small for them."""


def footprint(model: MiniMax, limits: Limits, proposer: Proposer | None = None) -> Footprint:
    kv_dtype = _kv_dtype(model, limits.kv_cache_dtype)
    describe = functools.partial(describe_state, model, kv_dtype, proposer=proposer)
    snapshots = _snapshots(model, limits)
    width = pages_for(limits.max_model_len or model.config.max_positions or UNSTATED_CONTEXT)
    states = describe(pages=0, slots=limits.max_num_seqs, snapshots=snapshots, table_width=width)
    step = _activation_bytes(model, limits) + (_speculation_bytes(model, limits, proposer) if proposer else 0)
    return Footprint(
        kv_dtype=kv_dtype,
        snapshots=snapshots,
        weights=bytes_per_device((model, proposer)),
        states=bytes_per_device(states),
        activations=_with_vision_bytes(model, limits, step),
        page=bytes_per_device(describe(pages=1, slots=0, snapshots=0)),
    )


def _kv_dtype(model: MiniMax, given: DTypeLike) -> jnp.dtype:
    return cache_dtype(given, model.dtype, model.mesh.devices.flat[0] if isinstance(model.mesh, Mesh) else None)


def _snapshots(model: MiniMax, limits: Limits) -> int:
    if not limits.enable_prefix_caching or "lightning" not in model.config.mixers:
        return 0
    return limits.max_num_snapshots or max(limits.max_num_seqs // 2, 4)


def describe_state(
    model: MiniMax,
    kv_dtype: DTypeLike,
    *,
    pages: int,
    slots: int,
    snapshots: int,
    table_width: int = 0,
    proposer: Proposer | None = None,
) -> State:
    """The counts are each group's. In its pool of lightning states, the snapshots follow the slots."""

    def table(dtype: DTypeLike, *columns: int) -> Any:
        return jax.ShapeDtypeStruct((groups * slots, *columns), dtype, sharding=sharding(model.mesh, ("batch",)))

    vocab, groups = model.config.vocab_size, ways(model.mesh, "batch")
    caches = describe_caches(model.config, model.mesh, model.dtype, kv_dtype, pages=pages, slots=slots + snapshots)
    history = History(
        table(jnp.bool_, vocab),
        table(jnp.int32, vocab),
        *(table(each, MOST_BIASED) for each in ("int32", "float32", "int32")),
    )
    latest = Latest(table(jnp.int32), table(jnp.int32), table(jnp.int32, proposer.length) if proposer else None)
    drafting = proposer and proposer.describe_cache(
        groups * pages, _kv_dtype(model, own) if (own := proposer.kv_cache_dtype) else kv_dtype
    )
    return State(caches[: len(model.layers)], table(jnp.int32, table_width), history, latest, drafting)


def usable_memory(model: MiniMax, utilization: float, pool_fraction: float) -> int | None:
    """The bytes that the engine may take on each GPU, or None on a CPU, which reports no limit."""
    reports = [device.memory_stats() for device in model.mesh.local_devices]
    if not all(report and report.get("bytes_limit") for report in reports):
        return None
    share = min(utilization / pool_fraction, 1)
    return min(int(report["bytes_limit"] * share) - report["bytes_in_use"] for report in reports)


def fit(model: MiniMax, limits: Limits, memory: int | None, proposer: Proposer | None = None) -> Capacity:
    """Size the cache of a described model for devices with `memory` bytes each, or refuse.

    Snapshots that nobody asked for give way, if the rest fits only without them.
    """
    try:
        return _fit(model, limits, memory, proposer)
    except DoesNotFit:
        if limits.max_num_snapshots or not _snapshots(model, limits):
            raise
    return _fit(model, replace(limits, enable_prefix_caching=False), memory, proposer)


def _fit(model: MiniMax, limits: Limits, memory: int | None, proposer: Proposer | None) -> Capacity:
    claimed, slots = model.config.max_positions, limits.max_num_seqs
    if claimed and limits.max_model_len and limits.max_model_len > claimed:
        raise InputError(f"max_model_len is {limits.max_model_len}, but the model's context ends at {claimed} tokens.")
    longest = limits.max_model_len or claimed or UNSTATED_CONTEXT
    # The page table is taken at its widest, so that asking for a shorter context never changes the rest.
    needs = footprint(model, replace(limits, max_model_len=max(longest, claimed or UNSTATED_CONTEXT)), proposer)

    budget = limits.kv_cache_memory_bytes
    if memory is None:
        budget = budget or CPU_KV_BYTES // model.mesh.size
    else:
        left = memory - needs.fixed
        if left < (budget or needs.page):
            raise DoesNotFit(
                f"The model does not fit: each device has {format_bytes(memory)} to use, and needs "
                f"{format_bytes(needs.weights)} for weights, {format_bytes(needs.states)} for the states of {slots} "
                f"sequences, {format_bytes(needs.activations)} for activations and "
                f"{format_bytes(budget or needs.page)} for KV pages. Use more devices, raise gpu_memory_utilization, "
                "or lower max_num_seqs; `minimax-jax plan` says what would fit."
            )
        budget = budget or left

    pages = slots * pages_for(longest)
    if needs.page:
        pages = min(pages, budget // needs.page)
    if pages * PAGE_SIZE < (needed := limits.max_model_len or 1):
        option = "gpu_memory_utilization" if memory and not limits.kv_cache_memory_bytes else "kv_cache_memory_bytes"
        raise DoesNotFit(
            f"A context of {needed} tokens needs {format_bytes(pages_for(needed) * needs.page)} of KV cache a device, "
            f"but there is {format_bytes(budget)}, which holds {pages * PAGE_SIZE} tokens. Lower max_model_len, or "
            f"raise {option}."
        )
    return Capacity(
        kv_dtype=needs.kv_dtype,
        pages=pages,
        prefix_caching=limits.enable_prefix_caching,
        snapshots=needs.snapshots,
        max_model_len=min(longest, pages * PAGE_SIZE),
        max_num_seqs=slots,
        max_num_batched_tokens=limits.max_num_batched_tokens,
    )


def warn_if_snapshots_gave_way(limits: Limits, capacity: Capacity) -> None:
    if limits.enable_prefix_caching and not capacity.prefix_caching:
        logger.warning("Prefix caching is off, because its snapshots do not fit. Try a low max_num_snapshots.")


def log_capacity(
    model: MiniMax, limits: Limits, capacity: Capacity, pool_fraction: float, proposer: Proposer | None = None
) -> None:
    needs, utilization = footprint(model, capacity.granted(limits), proposer), limits.gpu_memory_utilization
    warn_if_snapshots_gave_way(limits, capacity)
    if pool_fraction < utilization and not is_host(model.mesh):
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
        needs.page // PAGE_SIZE,
        format_bytes(needs.states),
        capacity.max_num_seqs,
    )


def _activation_bytes(model: MiniMax, limits: Limits) -> int:
    """A generous estimate of a step's temporaries: its widest activations, its logits, and room to spare."""
    config, groups, size = model.config, ways(model.mesh, "batch"), ways(model.mesh, "heads")
    mixer, dense = 8 * config.num_heads * config.head_dim // size, 4 * config.dense_width // size
    choice = config.hidden_size + config.expert_width // ways(model.mesh, "expert_width")
    # Any device's experts may get every group's tokens, which are also held on their way in and out.
    experts = max(4, groups) * config.experts_per_token * choice + 2 * (groups - 1) * config.hidden_size
    activations = limits.max_num_batched_tokens * (4 * config.hidden_size + max(mixer, experts, dense))
    return 4 * (activations + 8 * limits.max_num_seqs * config.vocab_size) + 2**29


def _with_vision_bytes(model: MiniMax, limits: Limits, step: int) -> int:
    """The tower never runs together with a step, so they share their temporaries. Its results are kept beside them."""
    if (vision := model.config.vision) is None:
        return step
    devices = ways(model.mesh, "heads")
    heads = vision.hidden_size // (1 if vision.num_heads % devices else devices)
    tower = BUCKETS[-1] * (PATCH_VALUES + 4 * (2 * vision.hidden_size + 4 * heads)) + 2**29
    rows = KEPT_TOKENS + max(limits.max_num_batched_tokens, 2 * limits.max_num_seqs)
    return max(step, tower) + rows * model.config.hidden_size * model.dtype.itemsize


def _speculation_bytes(model: MiniMax, limits: Limits, proposer: Proposer) -> int:
    """The logits of drafts, their lightning keys and values, and two steps' hidden states for the proposer."""
    config, buckets = model.config, make_buckets(limits.max_num_seqs, 1, model.mesh, proposer.length)
    lightning = 2 * config.mixers.count("lightning") * config.num_heads * config.head_dim // ways(model.mesh, "heads")
    drafts = max(each.tokens - each.rows for each in buckets if each.decode) * (8 * config.vocab_size + 2 * lightning)
    return 4 * (drafts + 3 * limits.max_num_batched_tokens * len(proposer.aux_layers) * config.hidden_size)
