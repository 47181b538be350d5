"""Settling which kernels a model runs on, before its weights take the memory."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.distributed import ALONE, Hosts
from minimax_jax.engine.sizing import UNSTATED_CONTEXT, Capacity, describe_state
from minimax_jax.engine.speculation import steps
from minimax_jax.engine.speculation.programs import shared_with
from minimax_jax.engine.speculation.proposer import Proposer
from minimax_jax.engine.worker.buckets import Bucket, draft_lengths, make_buckets
from minimax_jax.engine.worker.packing import pack
from minimax_jax.engine.worker.steps import State, forward_step
from minimax_jax.errors import InputError
from minimax_jax.model.cache import pages_for
from minimax_jax.model.fusing import fused
from minimax_jax.model.sharding import ways
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.vision import buckets_for, padding
from pallas_kernels import dispatch


def for_device(options: LoadOptions, device_kind: str) -> LoadOptions:
    """With `kernels` settled, or refused, if no kernel can run on this kind of device."""
    with _as_input_error():
        return replace(options, kernels=dispatch.narrow(options.kernels, device_kind))


def choose_kernels(
    model: MiniMax, capacity: Capacity | None, hosts: Hosts = ALONE, proposer: Proposer | None = None
) -> None:
    """Have each op of a described model check or refuse its kernels.

    "auto" checks every step that an engine of this capacity can run, or with none, an engine with the default limits.
    """
    if model.kernels == "xla" or dispatch.takes_native(model.kernels, kind := model.mesh.devices.flat[0].device_kind):
        return
    limits, kv_dtype = (capacity, capacity.kv_dtype) if capacity else (Limits(), model.dtype)
    model = fused(model) if capacity else model
    longest, aux_layers = (proposer.length, proposer.aux_layers) if proposer else (0, ())
    buckets = make_buckets(limits.max_num_seqs, limits.max_num_batched_tokens, model.mesh, longest)
    width = pages_for(limits.max_model_len or model.config.max_positions or UNSTATED_CONTEXT)
    state = describe_state(model, kv_dtype, pages=1, slots=1, snapshots=0, table_width=width, proposer=proposer)
    specs = jax.tree.map(lambda array: array.sharding.spec, state.drafting)

    def step(bucket: Bucket, model: MiniMax, proposer: Proposer | None, state: State) -> None:
        tokens, rows = map(jnp.asarray, pack([], bucket, {}, ways(model.mesh, "batch")))
        tables = state.page_table, state.latest
        inputs: Any = model, state.caches, *tables, tokens, rows
        _, _, forwarded, _ = forward_step(*inputs, decode=bucket.decode, aux_layers=aux_layers)
        if proposer and forwarded.fed:
            drafting = (proposer, shared_with(model)), state.drafting, *tables, rows
            steps.update(*drafting, forwarded.fed, mesh=model.mesh, specs=specs)
            for length in draft_lengths(longest):
                steps.propose(*drafting, length, mesh=model.mesh, specs=specs)

    def trace(buckets: list[Bucket]) -> None:
        for bucket in buckets:
            jax.eval_shape(functools.partial(step, bucket), model, proposer, state)
        for size in buckets_for(limits.max_model_len or UNSTATED_CONTEXT) if model.vision else ():
            jax.eval_shape(lambda vision, *arrays: vision(*arrays), model.vision, *padding(size))

    if model.kernels == "auto":
        dispatch.check_ahead(lambda: trace(buckets), kind, hosts.gather)
    else:
        with _as_input_error():
            trace([buckets[0], next(bucket for bucket in buckets if not bucket.decode)])


@contextlib.contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except dispatch.Unsupported as error:
        raise InputError(str(error)) from error
