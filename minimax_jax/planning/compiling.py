"""The engine's real steps, compiled for a deployment's GPUs, and what the compiler says of them."""

import time
from dataclasses import dataclass, replace
from typing import Any

import jax

from minimax_jax.engine.worker.buckets import make_buckets
from minimax_jax.engine.worker.packing import pack
from minimax_jax.engine.worker.programs import Programs
from minimax_jax.errors import InputError
from minimax_jax.loading.kernels import choose_kernels
from minimax_jax.model.cache import pages_for
from minimax_jax.model.sharding import make_mesh
from minimax_jax.planning import hlo, toolchain
from minimax_jax.planning.deployment import Deployment
from minimax_jax.planning.gpus import check_compilable, stand_ins
from pallas_kernels import dispatch

STEPS = ("prefill", "decode")


@dataclass(frozen=True, kw_only=True)
class CompiledStep:
    """The largest step of its kind. Bytes are for each device."""

    step: str
    tokens: int
    rows: int
    seconds: float
    argument_bytes: int
    in_place_bytes: int
    temporary_bytes: int
    total_bytes: int
    kernel_launches: int
    collectives: dict[str, int]
    copies: list[str]
    """The instructions that copy or gather a weight or a cache."""


def check_can_compile(deployment: Deployment) -> None:
    check_compilable(deployment.gpu)
    if missing := toolchain.missing():
        raise InputError(f"Compiling for a GPU needs {missing}. Install minimax-jax[cuda], which works with no GPU.")


def compile_step(deployment: Deployment, step: str) -> CompiledStep:
    """For a deployment that fits. A fresh copy of it travels, without the model that it has described."""
    return toolchain.run_apart(compile_here, replace(deployment), step)


def compile_here(deployment: Deployment, step: str) -> CompiledStep:
    capacity, options, started = deployment.capacity, deployment.options, time.monotonic()
    assert capacity is not None
    dispatch.skip_checks()
    size = deployment.model.mesh.size
    devices = stand_ins(deployment.gpu, size, deployment.memory)
    mesh = make_mesh(deployment.config, size, options.expert_parallel_size, devices)
    model = deployment.describe(mesh)
    choose_kernels(model, capacity)

    programs, buckets = Programs(model, capacity), make_buckets(capacity.max_num_seqs, capacity.max_num_batched_tokens)
    bucket = max(each for each in buckets if each.decode == (step == "decode"))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = programs.compile_step(pack([], bucket, pages_for(capacity.max_model_len)), decode=bucket.decode)
    memory: list[Any] = [each.memory_analysis() for each in compiled]
    program, temporary = compiled[0].as_text() or "", max(each.temp_size_in_bytes for each in memory)
    arguments, in_place, outputs = (
        sum(getattr(each, f"{part}_size_in_bytes") for each in memory) for part in ("argument", "alias", "output")
    )
    return CompiledStep(
        step=step,
        tokens=bucket.tokens,
        rows=bucket.rows,
        seconds=round(time.monotonic() - started, 1),
        argument_bytes=arguments,
        in_place_bytes=in_place,
        temporary_bytes=temporary,
        total_bytes=arguments + temporary + outputs - in_place,
        kernel_launches=hlo.kernel_launches(program),
        collectives=hlo.collectives(program),
        copies=hlo.copies(program, ("weights", "args[0]")),
    )
