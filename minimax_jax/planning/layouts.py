"""The ways to lay a model over some GPUs, compared under one load."""

from contextlib import suppress
from dataclasses import dataclass

from minimax_jax.errors import InputError
from minimax_jax.model.cache import pages_for
from minimax_jax.planning.deployment import Deployment
from minimax_jax.planning.traffic import decode_bytes, interconnect_seconds
from pallas_kernels.attention import PAGE_SIZE

LOAD_CONTEXT = 32_768
"""The load is as many sequences of this length as fit."""
WANTED_CONTEXT = 131_072


@dataclass(frozen=True, kw_only=True)
class Layout:
    """If the model does not fit so, all but the sizes are zero."""

    data_parallel_size: int
    tensor_parallel_size: int
    max_model_len: int = 0
    kv_tokens: int = 0
    batch: int = 0
    bandwidth_milliseconds: float = 0
    interconnect_milliseconds: float = 0
    tokens_per_second: int = 0
    """If a step took just those two floors."""


def compare_layouts(asked: Deployment, gpus: int) -> list[Layout]:
    """Each that uses all of them, the best first: the fastest that holds `WANTED_CONTEXT`, or else the longest."""
    found = []
    for groups in (count for count in range(1, gpus + 1) if gpus % count == 0):
        if gpus // groups in asked.group_sizes(groups):
            with suppress(InputError):  # A packed tensor may not split so.
                found.append(_measure(asked.on(gpus // groups, groups)))
    return sorted(found, key=lambda each: (-min(each.max_model_len, WANTED_CONTEXT), -each.tokens_per_second))


def _measure(deployment: Deployment) -> Layout:
    model, capacity, groups = deployment.model, deployment.capacity, deployment.groups
    if capacity is None:
        return Layout(data_parallel_size=groups, tensor_parallel_size=model.mesh.size // groups)
    context = min(LOAD_CONTEXT, capacity.max_model_len)
    batch = groups * min(capacity.max_num_seqs, capacity.pages // pages_for(context))
    memory = decode_bytes(model, capacity, batch, context) / deployment.gpu.bandwidth
    links = interconnect_seconds(model, deployment.gpu, batch)
    return Layout(
        data_parallel_size=groups,
        tensor_parallel_size=model.mesh.size // groups,
        max_model_len=capacity.max_model_len,
        kv_tokens=groups * capacity.pages * PAGE_SIZE,
        batch=batch,
        bandwidth_milliseconds=round(1000 * memory, 3),
        interconnect_milliseconds=round(1000 * links, 3),
        tokens_per_second=round(batch / (memory + links)),
    )
