"""The model under test, under the settings that were asked for and under plainer ones."""

import gc
from dataclasses import replace

import numpy as np

from minimax_jax.config.engine import Limits
from minimax_jax.engine.sizing import Capacity, DoesNotFit
from minimax_jax.errors import InputError
from minimax_jax.loading.prepare import PreparedModel
from minimax_jax.loading.weights import Source
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.sharding import make_mesh, parallel_sizes, sharding
from minimax_jax.model.stack import MiniMax
from minimax_jax.runtime import format_bytes, host_memory
from pallas_kernels.dispatch import is_host


def with_options(prepared: PreparedModel, **changes: object) -> PreparedModel:
    return replace(prepared, options=replace(prepared.options, **changes))  # type: ignore[arg-type]


def as_asked(prepared: PreparedModel, limits: Limits, tokens: int) -> PreparedModel:
    """With each default filled in, and a context that holds the text. It is refused now if it is too large."""
    if (longest := limits.max_model_len or tokens) < tokens:
        raise InputError(f"The text has {tokens} tokens, but max_model_len is {longest}. Lower --tokens.")
    model = prepared.describe()
    sizes = parallel_sizes(model.mesh)
    asked = replace(with_options(prepared, dtype=model.dtype, **sizes), limits=replace(limits, max_model_len=longest))
    _fit(asked)
    return asked


def in_float32(prepared: PreparedModel, limits: Limits) -> PreparedModel:
    """The reference, which keeps no cache. It is refused now if it is too large."""
    least = Limits(max_model_len=1, max_num_seqs=1, gpu_memory_utilization=limits.gpu_memory_utilization)
    reference = replace(with_options(prepared, dtype="float32", kernels="xla", fp8_activations=False), limits=least)
    try:
        _fit(reference)
    except DoesNotFit:
        model = reference.describe()
        raise DoesNotFit(
            f"The float32 reference does not fit: its {len(model.layers)} layers take "
            f"{format_bytes(bytes_per_device(model))} a device. Verify fewer of them with --layers."
        ) from None
    return reference


def load_alone(prepared: PreparedModel) -> tuple[MiniMax, Capacity]:
    gc.collect()  # The last model's weights must be gone before this one is sized.
    capacity = _fit(prepared)
    return prepared.load(), capacity


def read_whole(source: Source, name: str) -> np.ndarray:
    """One tensor as the files hold it, which no cast of the model can have touched."""
    return np.asarray(source.read({name: sharding(make_mesh(source.config, 1, 1))})[name])


def _fit(prepared: PreparedModel) -> Capacity:
    model = prepared.describe()
    if is_host(model.mesh) and (weights := bytes_per_device(model) * model.mesh.size) > (host := host_memory()):
        raise DoesNotFit(f"The weights take {format_bytes(weights)}, and this host has {format_bytes(host)}.")
    assert prepared.capacity is not None
    return prepared.capacity
