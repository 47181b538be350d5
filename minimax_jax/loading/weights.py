"""Putting values into a described model, each device reading only its own slices."""

import functools
import itertools
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from convert.checkpoint import Checkpoint
from convert.config.model import ModelConfig
from minimax_jax.errors import InputError
from minimax_jax.loading.dummy import RandomWeights
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.fusing import fuse
from minimax_jax.model.sharding import parallel_sizes, sharding
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.vocabulary import Vocabulary
from minimax_jax.model.weights import named_weights
from minimax_jax.runtime import format_bytes
from minimax_jax.tokenizer import VISION_TOKENS, Tokenizer

Source = Checkpoint | RandomWeights

logger = logging.getLogger(__name__)


def load_weights(model: MiniMax, checkpoint: Source, tokenizer: Tokenizer | None, *, for_engine: bool = False) -> None:
    """Read a described model's weights, a layer at a time so that a cast never holds two copies of more than that.

    For an engine, each layer is fused as soon as it is read, so that the next can use the memory which that frees.
    """
    mesh, variables = model.mesh, named_weights(model)
    logger.info(
        "%s %s a device in %s on %s: %s",
        "Making random weights," if isinstance(checkpoint, RandomWeights) else "Loading",
        format_bytes(bytes_per_device(model)),
        model.dtype,
        mesh.devices.flat[0].device_kind,
        ", ".join(f"{name}={size}" for name, size in parallel_sizes(mesh).items()),
    )
    repacked = as_held(checkpoint, variables)
    for (group, *place), names in itertools.groupby(list(variables), key=lambda name: name.split(".")[:2]):
        read_variables(repacked, {name: variables.pop(name) for name in names}, mesh)
        if for_engine and group == "layers":
            fuse(model.layers[int(place[0])])
    model.vocabulary = _find_vocabulary(model, tokenizer, stop_tokens(checkpoint, tokenizer))


def as_held(checkpoint: Source, variables: Mapping[str, Any]) -> Source:
    """With its tensors in the forms of these variables, and with their spare experts."""
    counts = {name: each.shape[0] for name, each in variables.items() if each.axes[:1] == ("experts",)}
    return checkpoint.repacked().with_experts(counts)


def without_spare_experts(variable: Any, config: ModelConfig) -> Array:
    """Its value, without the experts that only even out the devices' shares."""
    spare = variable.axes[:1] == ("experts",) and variable.shape[0] > config.num_experts
    return variable.get_value()[: config.num_experts] if spare else variable.get_value()


def stop_tokens(checkpoint: Source, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    return tuple(dict.fromkeys(checkpoint.generation.stop_token_ids + (tokenizer.stop_token_ids if tokenizer else ())))


def read_variables(checkpoint: Source, variables: Mapping[str, nnx.Variable], mesh: Mesh) -> None:
    wanted = {name: variable.get_value() for name, variable in variables.items()}
    # Scales whose blocks the mesh cuts cannot be split as they are stored, so each device reads them all.
    cut = {name for name, target in wanted.items() if checkpoint.tensors[name].shape != target.shape}
    arrays = checkpoint.read({name: sharding(mesh) if name in cut else wanted[name].sharding for name in wanted})
    for name, variable in variables.items():
        array = arrays.pop(name)
        if name in cut:
            array = _repeat_scales(array, variable.repeats, wanted[name])
        variable.set_value(cast(name, array, wanted[name].dtype))


def _repeat_scales(scales: Array, repeats: tuple[int, int], target: jax.ShapeDtypeStruct) -> Array:
    """Give each of the finer blocks the scale of the stored block that it lies in."""
    rows, columns = (np.arange(count) // times for count, times in zip(target.shape[-2:], repeats, strict=True))
    repeated = np.asarray(scales)[..., rows[:, None], columns]
    return jax.make_array_from_callback(target.shape, target.sharding, repeated.__getitem__)


def cast(name: str, array: Array, dtype: jnp.dtype) -> Array:
    if array.dtype == dtype:
        return array
    if dtype == jnp.float8_e8m0fnu:
        # These bytes were always in this format, and only now get the dtype that says so.
        return jax.lax.bitcast_convert_type(array, dtype)
    converted = array.astype(dtype)
    if dtype == jnp.float16 and jnp.isinf(converted).any():
        raise InputError(f"{name} has values too large for float16. Use dtype bfloat16 or float32.")
    return converted


def _find_vocabulary(model: MiniMax, tokenizer: Tokenizer | None, stop: tuple[int, ...]) -> Vocabulary:
    size = model.config.vocab_size
    if tokenizer is None:
        return Vocabulary(size, num_tokens=size, stop_token_ids=stop)
    num_tokens = min(max(tokenizer.ids) + 1, size)
    blank = np.flatnonzero(_blank_rows(model.embed_tokens.weight[...], model.mesh)).tolist()
    untrained = (tokenizer.added_ids.intersection(blank) | (set(range(num_tokens)) - tokenizer.ids)) - set(stop)
    untrained |= {id for id in map(tokenizer.backend.token_to_id, VISION_TOKENS) if id is not None}
    return Vocabulary(size, num_tokens, tuple(sorted(untrained)), stop)


@functools.partial(jax.jit, static_argnames="mesh")
def _blank_rows(table: Array, mesh: Mesh) -> Array:
    return jax.lax.with_sharding_constraint(jnp.all(table == 0, axis=1), sharding(mesh))
