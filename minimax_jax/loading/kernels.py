"""Settling which kernels a model runs on, before its weights take the memory."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp

from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.distributed import ALONE, Hosts
from minimax_jax.engine.sizing import UNSTATED_CONTEXT, Capacity
from minimax_jax.engine.worker.buckets import Bucket, make_buckets
from minimax_jax.errors import InputError
from minimax_jax.model.batch import Batch
from minimax_jax.model.cache import describe_caches, pages_for
from minimax_jax.model.fusing import fused
from minimax_jax.model.stack import MiniMax, forward
from pallas_kernels import dispatch
from pallas_kernels.attention.packing import Packing


def for_device(options: LoadOptions, device_kind: str) -> LoadOptions:
    """With `kernels` settled, or refused, if no kernel can run on this kind of device."""
    with _as_input_error():
        return replace(options, kernels=dispatch.narrow(options.kernels, device_kind))


def choose_kernels(model: MiniMax, capacity: Capacity | None, hosts: Hosts = ALONE) -> None:
    """Have each op of a described model check or refuse its kernels.

    "auto" checks every step that an engine of this capacity can run, or with none, an engine with the default limits.
    """
    if model.kernels == "xla":
        return
    limits, kv_dtype = (capacity, capacity.kv_dtype) if capacity else (Limits(), model.dtype)
    model = fused(model) if capacity else model
    buckets = make_buckets(limits.max_num_seqs, limits.max_num_batched_tokens, model.mesh)
    width = pages_for(limits.max_model_len or model.config.max_positions or UNSTATED_CONTEXT)
    caches = describe_caches(model.config, model.mesh, model.dtype, kv_dtype, pages=1, slots=1)[: len(model.layers)]

    def trace(buckets: list[Bucket]) -> None:
        for tokens, rows, decode in buckets:
            ids, column, table = (
                jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(tokens,), (rows,), (rows, width)]
            )
            packing = Packing._make([table, column, column, column])
            batch = jax.eval_shape(functools.partial(Batch.build, decode=decode), ids, packing, column)
            jax.eval_shape(lambda model, batch, caches: forward(model, batch.mixed(), caches), model, batch, caches)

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
