"""One way of running a model: which GPUs, how many, and with which options."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jax.sharding import AbstractMesh

from convert.config.model import ModelConfig
from convert.quantizing.weights import QUANTIZERS, quantized_config, requantized_tensors
from convert.tensors.specs import TensorSpec
from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.engine.sizing import Capacity, DoesNotFit, fit
from minimax_jax.engine.speculation.proposer import Proposer
from minimax_jax.errors import check_choice
from minimax_jax.loading.prepare import describe_model
from minimax_jax.loading.speculation import Speculation
from minimax_jax.model.sharding import MESH_AXES, AnyMesh, mesh_shape, workable_sizes
from minimax_jax.model.stack import MiniMax
from minimax_jax.planning.gpus import GPU, find_gpu

MOST_GPUS = 64


@dataclass(frozen=True, kw_only=True)
class Deployment:
    config: ModelConfig
    tensors: Mapping[str, TensorSpec]
    gpu_name: str = "h100"
    quantize: str | None = None
    """Plan for what `convert --quantize` would make of the model."""
    options: LoadOptions = field(default_factory=LoadOptions)
    limits: Limits = field(default_factory=Limits)
    speculation: Speculation | None = None

    @property
    def gpu(self) -> GPU:
        return find_gpu(self.gpu_name)

    @property
    def memory(self) -> int:
        """The bytes that the engine may take on each GPU."""
        return int(self.gpu.memory * self.limits.gpu_memory_utilization)

    @property
    def groups(self) -> int:
        return self.options.data_parallel_size

    def __post_init__(self) -> None:
        if self.limits.kv_cache_dtype == "fp8":
            object.__setattr__(self, "limits", replace(self.limits, kv_cache_dtype=self.gpu.fp8))

    @functools.cached_property
    def model(self) -> MiniMax:
        size = self.options.tensor_parallel_size or 1
        shape = mesh_shape(self.config, size, self.options.expert_parallel_size, MOST_GPUS, self.groups)
        return self.describe(AbstractMesh(shape, MESH_AXES))

    @functools.cached_property
    def proposer(self) -> Proposer | None:
        return self.speculation.describe(self.model) if self.speculation else None

    @functools.cached_property
    def capacity(self) -> Capacity | None:
        """What `LLM` would hold, or None if it would refuse for want of memory."""
        try:
            return fit(self.model, self.limits, self.memory, self.proposer)
        except DoesNotFit:
            return None

    def describe(self, mesh: AnyMesh) -> MiniMax:
        config, tensors = self.config, self.tensors
        if self.quantize is not None:
            check_choice("quantize", self.quantize, QUANTIZERS)
            tensors = requantized_tensors(config, tensors, self.quantize)
            config = quantized_config(config, self.quantize)
        return describe_model(config, tensors, mesh, self.options)

    def on(self, size: int, groups: int | None = None) -> "Deployment":
        sizes = replace(self.options, tensor_parallel_size=size, data_parallel_size=groups or self.groups)
        return replace(self, options=sizes)

    def on_fewest(self) -> "Deployment":
        """With the smallest groups that fit, or failing that with the largest that divide the model."""
        sizes = self.group_sizes(self.groups) or [MOST_GPUS]
        # Hosts come with 1, 2, 4 or 8 GPUs, so another number would leave some idle.
        whole_hosts = [size for size in sizes if 8 % size == 0 or size % 8 == 0] or sizes
        return next((each for each in map(self.on, whole_hosts) if each.capacity), self.on(whole_hosts[-1]))

    def group_sizes(self, groups: int) -> list[int]:
        sizes = workable_sizes(self.config, self.options.expert_parallel_size, MOST_GPUS, groups)
        if self.speculation and (draft := self.speculation.draft):
            return [size for size in sizes if draft.splits_over(size)] or sizes
        return sizes
