"""From a checkpoint and the options to a sharded model."""

import contextlib
import functools
import logging
import os
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from convert import ModelConfig, open_checkpoint
from convert.outline import open_outline
from convert.quantisation import SCALE
from convert.tensors import TensorSpec, expected_tensors
from minimax_jax.batch import Batch
from minimax_jax.cache import describe_caches, pages_for
from minimax_jax.dtypes import model_dtype
from minimax_jax.dummy import RandomWeights
from minimax_jax.engine.buckets import Bucket, make_buckets
from minimax_jax.engine.sizing import UNSTATED_CONTEXT, Capacity, Limits
from minimax_jax.errors import InputError, check_choice
from minimax_jax.filling import Source, fill_model
from minimax_jax.hosts import ALONE, Hosts
from minimax_jax.model.stack import MiniMax, forward
from minimax_jax.model.weights import Blueprint
from minimax_jax.sharding import AnyMesh, check_sizes, make_mesh
from minimax_jax.tokenizer import Tokenizer
from pallas_kernels import dispatch
from pallas_kernels.dispatch import Kernels

LoadFormat = Literal["auto", "dummy"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The options of `LLM` that decide what the model is and where it lies."""

    revision: str | None = None
    dtype: DTypeLike = "auto"
    tensor_parallel_size: int | None = None
    expert_parallel_size: int | None = None
    kernels: Kernels = "auto"
    fp8_activations: bool = False
    load_format: LoadFormat = "auto"

    def __post_init__(self) -> None:
        model_dtype(self.dtype, auto=jnp.float32)
        check_sizes(self.tensor_parallel_size, self.expert_parallel_size)
        check_choice("kernels", self.kernels, typing.get_args(Kernels))
        check_choice("load_format", self.load_format, typing.get_args(LoadFormat))
        if not isinstance(self.fp8_activations, bool):
            raise InputError(f"fp8_activations must be True or False, not {self.fp8_activations!r}.")

    def for_device(self, device_kind: str) -> "LoadOptions":
        """With `kernels` settled, or refused, if no kernel can run on this kind of device."""
        with _as_input_error():
            return replace(self, kernels=dispatch.narrow(self.kernels, device_kind))


def load(
    path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike = "auto",
    tensor_parallel_size: int | None = None,
    expert_parallel_size: int | None = None,
    kernels: Kernels = "auto",
    fp8_activations: bool = False,
    load_format: LoadFormat = "auto",
) -> MiniMax:
    """Load an Orbax folder, a Hugging Face folder or a Hub id as a sharded Flax module.

    The options are those of `LLM`. Each device reads only its own slice of the weights.
    """
    options = LoadOptions(
        revision=revision,
        dtype=dtype,
        tensor_parallel_size=tensor_parallel_size,
        expert_parallel_size=expert_parallel_size,
        kernels=kernels,
        fp8_activations=fp8_activations,
        load_format=load_format,
    )
    source, model = open_model(path, options)
    choose_kernels(model, model.dtype)
    fill_model(model, source, find_tokenizer(source))
    return model


def open_model(
    path: str | os.PathLike[str], options: LoadOptions, check: Callable[[MiniMax], object] = lambda model: None
) -> tuple[Source, MiniMax]:
    """Check a checkpoint against the options, and describe the model. No weight is read yet.

    Before a download, the options and `check` are tried on the model as its config alone describes it.
    """

    def describe(config: ModelConfig, tensors: Mapping[str, TensorSpec]) -> MiniMax:
        mesh = make_mesh(config, options.tensor_parallel_size, options.expert_parallel_size)
        return describe_model(config, tensors, mesh, narrowed(mesh.devices.flat[0].device_kind))

    if options.kernels == "pallas":
        # Whether there is a GPU is not known until JAX starts, and by then this would be too late.
        dispatch.make_room_for_the_interpreter()
    narrowed = functools.cache(options.for_device)
    source: Source
    if options.load_format == "dummy":
        source = RandomWeights(**vars(open_outline(path, options.revision)))
    else:
        source = open_checkpoint(
            path,
            revision=options.revision,
            before_download=lambda config: check(describe(config, expected_tensors(config))),
        )
    return source, describe(source.config, source.tensors)


def describe_model(
    config: ModelConfig, tensors: Mapping[str, TensorSpec], mesh: AnyMesh, options: LoadOptions
) -> MiniMax:
    """The model with a shape, dtype and sharding in place of each weight: enough to size it and to compile it."""
    if options.fp8_activations and (config.mx_scales or not any(name.endswith(SCALE) for name in tensors)):
        raise InputError(
            "fp8_activations needs weights in FP8 blocks, and this model has none. Leave it out, or convert a "
            "bfloat16 checkpoint with --quantize fp8."
        )
    dtype = model_dtype(options.dtype, auto=tensors["embed_tokens.weight"].dtype)
    return MiniMax(Blueprint(config, tensors, cast(Mesh, mesh), dtype, options.kernels, options.fp8_activations))


def choose_kernels(model: MiniMax, kv_dtype: DTypeLike, capacity: Capacity | None = None, hosts: Hosts = ALONE) -> None:
    """Have each op of a described model check or refuse its kernels, before the weights take the memory.

    "auto" checks every step that an engine of this capacity can run, or with none, an engine with the default limits.
    """
    if model.kernels == "xla":
        return
    limits = capacity or Limits()
    buckets = make_buckets(limits.max_num_seqs, limits.max_num_batched_tokens)
    width = pages_for(limits.max_model_len or model.config.max_positions or UNSTATED_CONTEXT)
    caches = describe_caches(model.config, model.mesh, model.dtype, kv_dtype, pages=1, slots=1)[: len(model.layers)]

    def trace(buckets: list[Bucket]) -> None:
        for tokens, rows, decode in buckets:
            shapes = (tokens,), (rows,), (rows,), (rows,), (rows, width), (rows,)
            columns = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes)
            batch = jax.eval_shape(functools.partial(Batch.build, decode=decode), *columns)
            jax.eval_shape(forward, model, batch, caches)

    if model.kernels == "auto":
        dispatch.check_ahead(lambda: trace(buckets), model.mesh.devices.flat[0].device_kind, hosts.gather)
    else:
        with _as_input_error():
            trace([buckets[0], next(bucket for bucket in buckets if not bucket.decode)])


@contextlib.contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except dispatch.Unsupported as error:
        raise InputError(str(error)) from error


def find_tokenizer(source: Source) -> Tokenizer | None:
    tokenizer = Tokenizer.find(source.folder) if source.folder else None
    if tokenizer is None and isinstance(source, RandomWeights) and source.config.vocab_size >= 256:
        logger.info("The model has no tokenizer, so each byte of text is one token")
        return Tokenizer.of_bytes()
    return tokenizer
