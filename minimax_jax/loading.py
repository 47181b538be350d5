"""From a checkpoint to a sharded model."""

import functools
import itertools
import logging
import os
import typing
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from convert import CheckpointError, ModelConfig, open_checkpoint
from convert.checkpoint import Checkpoint
from convert.tensors import TensorSpec, expected_tensors
from minimax_jax.cache import bytes_per_device
from minimax_jax.dtypes import model_dtype
from minimax_jax.errors import InputError, check_choice
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import Blueprint, named_weights
from minimax_jax.runtime import format_bytes
from minimax_jax.sharding import make_mesh, sharding, ways
from minimax_jax.tokenizer import Tokenizer
from minimax_jax.vocabulary import Vocabulary
from pallas_kernels.dispatch import Choice, Kernels
from pallas_kernels.lightning import select_kernels

logger = logging.getLogger(__name__)


def load(
    path: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "auto",
    tensor_parallel_size: int | None = None,
    expert_parallel_size: int | None = None,
    kernels: Kernels = "auto",
) -> MiniMax:
    """Load an Orbax folder, a Hugging Face folder or a Hub id as a sharded Flax module.

    The options are those of `LLM`. Each device reads only its own slice of the weights.
    """
    checkpoint, model = open_model(path, dtype, tensor_parallel_size, expert_parallel_size, kernels)
    fill_model(model, checkpoint, Tokenizer.find(checkpoint.folder))
    return model


def open_model(
    path: str | os.PathLike[str],
    dtype: DTypeLike,
    tensor_parallel_size: int | None,
    expert_parallel_size: int | None,
    kernels: Kernels,
    check: Callable[[MiniMax], object] = lambda model: None,
) -> tuple[Checkpoint, MiniMax]:
    """Check a checkpoint and the options, cheapest first, and describe the model. No weight is read yet.

    Before a download, the options and `check` are tried on the model as its config alone describes it.
    """
    model_dtype(dtype, auto=jnp.float32)
    check_choice("kernels", kernels, typing.get_args(Kernels))

    def describe(config: ModelConfig, tensors: Mapping[str, TensorSpec]) -> MiniMax:
        mesh = make_mesh(config, tensor_parallel_size, expert_parallel_size)
        return describe_model(config, tensors, mesh, dtype, kernels)

    checkpoint = open_checkpoint(path, before_download=lambda config: check(describe(config, expected_tensors(config))))
    return checkpoint, describe(checkpoint.config, checkpoint.tensors)


def describe_model(
    config: ModelConfig,
    tensors: Mapping[str, TensorSpec],
    mesh: Mesh,
    dtype: DTypeLike = "auto",
    kernels: Kernels = "auto",
) -> MiniMax:
    """The model with a shape, dtype and sharding in place of each weight: enough to size it and to compile it."""
    dtype = model_dtype(dtype, auto=tensors["embed_tokens.weight"].dtype)
    chosen: Choice = "xla"
    if "lightning" in config.mixers:
        try:
            chosen = select_kernels(kernels, head_dim=config.head_dim, dtype=dtype, device=mesh.devices.flat[0])
        except ValueError as error:
            raise InputError(str(error)) from error
    return MiniMax(Blueprint(config, tensors, mesh, dtype, chosen))


def fill_model(model: MiniMax, checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> None:
    """Read a described model's weights, a layer at a time so that a cast never holds two copies of more than that."""
    mesh, variables = model.mesh, named_weights(model)
    stop = tuple(dict.fromkeys(checkpoint.generation.stop_token_ids + (tokenizer.stop_token_ids if tokenizer else ())))
    if max(stop, default=0) >= model.config.vocab_size:
        raise CheckpointError(
            f"The stop token {max(stop)} is outside the model's {model.config.vocab_size} ids. "
            "Check that generation_config.json and the tokenizer belong to this model."
        )
    logger.info(
        "Loading %s a device in %s on %s: tensor_parallel_size=%d, expert_parallel_size=%d",
        format_bytes(bytes_per_device(model)),
        model.dtype,
        mesh.devices.flat[0].device_kind,
        mesh.size,
        ways(mesh, "experts"),
    )
    logger.info("Softmax attention, sparse attention and the MLPs use XLA, as they have no Pallas kernel yet")
    if unread := sorted(checkpoint.tensors.keys() - variables.keys()):
        raise CheckpointError(f"The checkpoint holds {unread[0]}, which this model has no use for.")

    for _, names in itertools.groupby(variables, key=lambda name: name.split(".")[:2]):
        _read(checkpoint, {name: variables[name] for name in names}, mesh)
    model.vocabulary = _find_vocabulary(model, tokenizer, stop)


def _read(checkpoint: Checkpoint, variables: Mapping[str, nnx.Variable], mesh: Mesh) -> None:
    wanted = {name: variable.get_value() for name, variable in variables.items()}
    # Scales whose blocks the mesh cuts cannot be split as they are stored, so each device reads them all.
    cut = {name for name, target in wanted.items() if checkpoint.tensors[name].shape != target.shape}
    arrays = checkpoint.read({name: sharding(mesh) if name in cut else wanted[name].sharding for name in wanted})
    for name, variable in variables.items():
        array = arrays.pop(name)
        if name in cut:
            array = _repeat_scales(array, variable.repeats, wanted[name])
        variable.set_value(_cast(name, array, wanted[name].dtype))


def _repeat_scales(scales: Array, repeats: tuple[int, int], target: jax.ShapeDtypeStruct) -> Array:
    """Give each of the finer blocks the scale of the stored block that it lies in."""
    rows, columns = (np.arange(count) // times for count, times in zip(target.shape[-2:], repeats, strict=True))
    repeated = np.asarray(scales)[..., rows[:, None], columns]
    return jax.make_array_from_callback(target.shape, target.sharding, repeated.__getitem__)


def _cast(name: str, array: Array, dtype: jnp.dtype) -> Array:
    if array.dtype == dtype:
        return array
    if dtype == jnp.float8_e8m0fnu:
        # These bytes were always in this format, and only now get the dtype that says so.
        return jax.lax.bitcast_convert_type(array, dtype)
    cast = array.astype(dtype)
    if dtype == jnp.float16 and jnp.isinf(cast).any():
        raise InputError(f"{name} has values too large for float16. Use dtype bfloat16 or float32.")
    return cast


def _find_vocabulary(model: MiniMax, tokenizer: Tokenizer | None, stop: tuple[int, ...]) -> Vocabulary:
    size = model.config.vocab_size
    if tokenizer is None:
        return Vocabulary(size, num_tokens=size, stop_token_ids=stop)
    num_tokens = min(max(tokenizer.ids) + 1, size)
    blank = np.flatnonzero(_blank_rows(model.embed_tokens.weight[...], model.mesh)).tolist()
    untrained = (tokenizer.added_ids.intersection(blank) | (set(range(num_tokens)) - tokenizer.ids)) - set(stop)
    return Vocabulary(size, num_tokens, tuple(sorted(untrained)), stop)


@functools.partial(jax.jit, static_argnames="mesh")
def _blank_rows(table: Array, mesh: Mesh) -> Array:
    return jax.lax.with_sharding_constraint(jnp.all(table == 0, axis=1), sharding(mesh))
