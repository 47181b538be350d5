"""The engine's real steps, compiled for a deployment's GPUs, and what the compiler says of them."""

import time
from dataclasses import dataclass, replace

import jax

from minimax_jax.cache import pages_for
from minimax_jax.engine.buckets import make_buckets
from minimax_jax.engine.programs import Programs
from minimax_jax.errors import InputError
from minimax_jax.loading import choose_kernels
from minimax_jax.planning import hlo, toolchain
from minimax_jax.planning.deployment import Deployment
from minimax_jax.planning.gpus import check_compilable, stand_ins
from minimax_jax.sharding import make_mesh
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
    choose_kernels(model, capacity.kv_dtype, capacity)

    programs, buckets = Programs(model, capacity), make_buckets(capacity.max_num_seqs, capacity.max_num_batched_tokens)
    bucket = max(each for each in buckets if each.decode == (step == "decode"))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = programs.lower_step(bucket, pages_for(capacity.max_model_len)).compile()
    memory, program = compiled.memory_analysis(), compiled.as_text()
    assert memory is not None
    assert program is not None
    arguments, in_place = memory.argument_size_in_bytes, memory.alias_size_in_bytes
    return CompiledStep(
        step=step,
        tokens=bucket.tokens,
        rows=bucket.rows,
        seconds=round(time.monotonic() - started, 1),
        argument_bytes=arguments,
        in_place_bytes=in_place,
        temporary_bytes=memory.temp_size_in_bytes,
        total_bytes=arguments + memory.temp_size_in_bytes + memory.output_size_in_bytes - in_place,
        kernel_launches=hlo.kernel_launches(program),
        collectives=hlo.collectives(program),
        copies=hlo.copies(program, ("weights", "state.caches")),
    )
