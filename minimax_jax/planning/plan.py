"""The figures of a deployment, by the arithmetic that `LLM` itself uses. Their names are the keys of `plan --json`."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from convert.errors import CheckpointError
from convert.quantizing.weights import QUANTIZERS, can_quantize
from convert.tensors.shapes import weight_shapes
from minimax_jax.engine.sizing import Capacity, footprint
from minimax_jax.errors import InputError
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.sharding import parallel_sizes
from minimax_jax.planning.deployment import Deployment
from minimax_jax.planning.gpus import GPUS
from minimax_jax.planning.traffic import decode_bytes, interconnect_seconds
from pallas_kernels.attention import PAGE_SIZE


@dataclass(frozen=True, kw_only=True)
class DecodeFloor:
    batch: int
    context: int
    bytes_per_device: int
    milliseconds: float
    interconnect_milliseconds: float


@dataclass(frozen=True, kw_only=True)
class Alternative:
    """One change that makes the model fit, and the context that it then has."""

    flags: str
    max_model_len: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    parameters: int
    gpu: str
    data_parallel_size: int
    tensor_parallel_size: int
    expert_parallel_size: int
    dtype: str
    kv_cache_dtype: str
    fits: bool
    prefix_caching: bool
    """False if it was turned off, or if the rest fits only without its snapshots."""
    snapshots: int

    usable_bytes_per_device: int
    weight_bytes_per_device: int
    draft_bytes_per_device: int
    """The part of them that is a draft model's."""
    vision_bytes_per_device: int
    """And the part that is the vision tower's."""
    state_bytes_per_device: int
    activation_bytes_per_device: int
    kv_bytes_per_device: int
    total_bytes_per_device: int
    kv_bytes_per_token: int

    kv_tokens: int
    """In all the groups together, as are the batches and `sequences_at_max_model_len`."""
    max_model_len: int
    max_num_seqs: int
    sequences_at_max_model_len: int
    context_at_max_num_seqs: int
    decode_floors: list[DecodeFloor]
    alternatives: list[Alternative]


def make_plan(deployment: Deployment) -> Plan:
    model, capacity, groups = deployment.model, deployment.capacity, deployment.groups
    limits = capacity.granted(deployment.limits) if capacity else deployment.limits
    needs, shapes = (
        footprint(model, limits, deployment.proposer),
        weight_shapes(model.config, with_head=model.lm_head is not None),
    )
    pages, longest = (capacity.pages, capacity.max_model_len) if capacity else (0, 0)
    shared_out = min(pages // limits.max_num_seqs * PAGE_SIZE, longest)
    loads = dict.fromkeys([(1, min(PAGE_SIZE, longest)), (1, longest), (groups * limits.max_num_seqs, shared_out)])
    return Plan(
        parameters=sum(map(math.prod, shapes.values())),
        gpu=deployment.gpu_name,
        **parallel_sizes(model.mesh),
        dtype=model.dtype.name,
        kv_cache_dtype=needs.kv_dtype.name,
        fits=capacity is not None,
        prefix_caching=limits.enable_prefix_caching,
        snapshots=needs.snapshots,
        usable_bytes_per_device=deployment.memory,
        weight_bytes_per_device=needs.weights,
        draft_bytes_per_device=bytes_per_device(deployment.proposer),
        vision_bytes_per_device=bytes_per_device(model.vision),
        state_bytes_per_device=needs.states,
        activation_bytes_per_device=needs.activations,
        kv_bytes_per_device=pages * needs.page,
        total_bytes_per_device=needs.fixed + pages * needs.page,
        kv_bytes_per_token=needs.page // PAGE_SIZE,
        kv_tokens=groups * pages * PAGE_SIZE,
        max_model_len=longest,
        max_num_seqs=limits.max_num_seqs,
        sequences_at_max_model_len=pages and groups * min(pages // math.ceil(longest / PAGE_SIZE), limits.max_num_seqs),
        context_at_max_num_seqs=shared_out,
        decode_floors=[_floor(deployment, capacity, *load) for load in loads if capacity and load[1]],
        alternatives=[] if capacity else list(_alternatives(deployment)),
    )


def _floor(deployment: Deployment, capacity: Capacity, batch: int, context: int) -> DecodeFloor:
    moved = decode_bytes(deployment.model, capacity, batch, context)
    milliseconds = round(1000 * moved / deployment.gpu.bandwidth, 3)
    links = round(1000 * interconnect_seconds(deployment.model, deployment.gpu, batch), 3)
    return DecodeFloor(
        batch=batch, context=context, bytes_per_device=moved, milliseconds=milliseconds, interconnect_milliseconds=links
    )


def _alternatives(asked: Deployment) -> Iterator[Alternative]:
    def limited(**changes: object) -> Deployment:
        return replace(asked, limits=replace(asked.limits, **changes))  # type: ignore[arg-type]

    more = asked.on_fewest()
    changes = {f"--tensor-parallel-size {more.options.tensor_parallel_size}": more}
    for method in QUANTIZERS:
        if method != asked.quantize and can_quantize(asked.config, method):
            changes[f"--quantize {method}"] = replace(asked, quantize=method)
    if asked.limits.max_model_len and (shorter := limited(max_model_len=None)).capacity:
        changes[f"--max-model-len {shorter.capacity.max_model_len}"] = shorter
    if asked.model.vision:
        changes["--language-model-only"] = replace(asked, options=replace(asked.options, language_model_only=True))
    changes["--kv-cache-dtype fp8"] = limited(kv_cache_dtype="fp8")
    changes["--max-num-seqs 1"] = limited(max_num_seqs=1)
    changes["--gpu-memory-utilization 0.95"] = limited(gpu_memory_utilization=0.95)
    changes |= {f"--gpu {name}": replace(asked, gpu_name=name) for name in GPUS if GPUS[name].memory > asked.gpu.memory}
    for flags, changed in changes.items():
        with suppress(CheckpointError, InputError):  # The model's sizes may not suit a format.
            if changed.capacity:
                yield Alternative(flags=flags, max_model_len=changed.capacity.max_model_len)
