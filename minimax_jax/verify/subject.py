"""The checkpoint under test, which is loaded under several settings, one after another."""

import gc
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
from flax import nnx

from convert.tensors import TensorSpec, expected_tensors
from minimax_jax.cache import bytes_per_device
from minimax_jax.engine.sizing import Capacity, DoesNotFit, Limits, fit, usable_memory
from minimax_jax.errors import InputError
from minimax_jax.filling import Source, fill_model
from minimax_jax.loading import LoadOptions, choose_kernels, describe_model, open_model
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import named_weights
from minimax_jax.runtime import format_bytes, request_memory_pool
from minimax_jax.sharding import make_mesh, sharding, ways


@dataclass(frozen=True)
class Settings:
    """All that decides the arithmetic, and the size of the cache."""

    options: LoadOptions
    limits: Limits

    def reaching(self, tokens: int) -> Self:
        """With a context that holds the text."""
        longest = self.limits.max_model_len or tokens
        if longest < tokens:
            raise InputError(f"The text has {tokens} tokens, but max_model_len is {longest}. Lower --tokens.")
        return replace(self, limits=replace(self.limits, max_model_len=longest))

    def in_float32(self) -> Self:
        """The reference keeps no cache, so it needs room for none."""
        options = replace(self.options, dtype="float32", kernels="xla", fp8_activations=False)
        least = Limits(max_model_len=1, max_num_seqs=1, gpu_memory_utilization=self.limits.gpu_memory_utilization)
        return replace(self, options=options, limits=least)

    def with_xla(self) -> Self:
        return replace(self, options=replace(self.options, kernels="xla"))

    def on_one_device(self) -> Self:
        return replace(self, options=replace(self.options, tensor_parallel_size=1, expert_parallel_size=1))


class Subject:
    """An open checkpoint, of which only the first `layers` layers are ever read. Its config keeps the full depth."""

    def __init__(self, path: str | os.PathLike[str], asked: Settings, layers: int | None = None) -> None:
        self._layers = layers
        self._pool_fraction = request_memory_pool(asked.limits.gpu_memory_utilization)

        def check_outline(model: MiniMax) -> None:
            self._check_room(model, expected_tensors(model.config), asked)

        self.source, model = open_model(path, asked.options, check=check_outline)
        self._check_room(model, self.source.tensors, asked)
        self.config = model.config
        self.mixers = self.config.mixers[:layers]
        options = replace(
            asked.options,
            dtype=model.dtype,
            kernels=model.kernels,
            tensor_parallel_size=model.mesh.size,
            expert_parallel_size=ways(model.mesh, "experts"),
        )
        self.asked = replace(asked, options=options)
        """The settings asked for, with each default filled in."""

    def load(self, settings: Settings) -> tuple[MiniMax, Capacity]:
        gc.collect()  # The last model's weights must be gone before this one is sized.
        options = settings.options
        mesh = make_mesh(self.config, options.tensor_parallel_size, options.expert_parallel_size)
        model = describe_model(self.config, self.source.tensors, mesh, options)
        capacity = self._fit(self._cut(model), settings.limits)
        choose_kernels(model, capacity.kv_dtype, capacity)
        fill_model(model, cast(Source, _Part(self.source, named_weights(model))), tokenizer=None)
        return model, capacity

    def _cut(self, model: MiniMax) -> MiniMax:
        if self._layers and self._layers > model.config.num_layers:
            raise InputError(f"--layers is {self._layers}, but the model has only {model.config.num_layers}.")
        model.layers = nnx.List(list(model.layers)[: self._layers])
        return model

    def _check_room(self, model: MiniMax, tensors: Mapping[str, TensorSpec], asked: Settings) -> None:
        """Refuse, before any download, a model that is too large in float32."""
        wide = asked.in_float32()
        needed = self._cut(describe_model(model.config, tensors, model.mesh, wide.options))
        try:
            self._fit(needed, wide.limits)
        except DoesNotFit:
            raise DoesNotFit(
                f"The float32 reference does not fit: its {len(needed.layers)} layers take "
                f"{format_bytes(bytes_per_device(needed))} a device. Verify fewer of them with --layers."
            ) from None

    def _fit(self, model: MiniMax, limits: Limits) -> Capacity:
        memory = usable_memory(model, limits.gpu_memory_utilization, self._pool_fraction)
        # CPU devices report no limit, and share the host's memory.
        host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if memory is None and (weights := bytes_per_device(model) * model.mesh.size) > host:
            raise DoesNotFit(f"The weights take {format_bytes(weights)}, and this host has {format_bytes(host)}.")
        return fit(model, limits, memory)


def read_whole(source: Source, name: str) -> np.ndarray:
    """One tensor as the files hold it, which no cast of the model can have touched."""
    return np.asarray(source.read({name: sharding(make_mesh(source.config, 1, 1))})[name])


class _Part:
    """A checkpoint that shows only some of its tensors."""

    def __init__(self, source: Source, names: Mapping[str, object]) -> None:
        self.tensors = {name: source.tensors[name] for name in names}
        self.generation, self.read = source.generation, source.read
