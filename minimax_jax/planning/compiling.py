"""The engine's real steps, compiled for a deployment's GPUs, and what the compiler says of them."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from minimax_jax.engine.worker.programs import Programs
from minimax_jax.errors import InputError
from minimax_jax.loading.kernels import choose_kernels
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.sharding import make_mesh, parallel_sizes
from minimax_jax.model.vision import PATCHES_A_TOKEN
from minimax_jax.planning import hlo, toolchain
from minimax_jax.planning.deployment import Deployment
from minimax_jax.planning.gpus import check_compilable, stand_ins
from minimax_jax.planning.thunks import ThunkCounts, count_thunks
from pallas_kernels import dispatch


@dataclass(frozen=True, kw_only=True)
class CompiledStep:
    """The largest step of its kind, and in decoding the largest with the longest drafts. Bytes are for each device."""

    step: str
    tokens: int
    rows: int
    seconds: float
    argument_bytes: int
    in_place_bytes: int
    temporary_bytes: int
    total_bytes: int
    kernel_launches: int
    """Of Pallas kernels."""
    model: ThunkCounts
    sampler: ThunkCounts | None
    """With every stage: penalties, a grammar, top-k and top-p, and logprobs."""
    speculation: ThunkCounts | None = None
    """Committing the accepted tokens, and the longest draft."""
    collectives: dict[str, int]
    copies: list[str]
    """The instructions that copy or gather a weight or a cache."""


def check_can_compile(deployment: Deployment) -> None:
    check_compilable(deployment.gpu)
    if missing := toolchain.missing():
        raise InputError(f"Compiling for a GPU needs {missing}. Install minimax-jax[cuda], which works with no GPU.")


def steps_of(deployment: Deployment) -> list[str]:
    return ["prefill", "decode", *["encode"] * bool(deployment.model.vision)]


def compile_step(deployment: Deployment, step: str) -> CompiledStep:
    """For a deployment that fits. A fresh copy of it travels, without the model that it has described."""
    return toolchain.run_apart(compile_encoder if step == "encode" else compile_here, replace(deployment), step)


@contextlib.contextmanager
def programs_for(deployment: Deployment) -> Iterator[Programs]:
    """In a process that `toolchain.run_apart` has started. What the block lowers is for the deployment's GPUs."""
    capacity, mesh = deployment.capacity, deployment.model.mesh
    assert capacity is not None
    dispatch.skip_checks()
    devices = stand_ins(deployment.gpu, mesh.size, deployment.memory)
    model = deployment.describe(make_mesh(deployment.config, devices=devices, **parallel_sizes(mesh)))
    proposer = deployment.speculation.describe(model) if deployment.speculation else None
    choose_kernels(model, capacity, proposer=proposer)
    with jax.sharding.use_abstract_mesh(model.mesh.abstract_mesh):
        yield Programs(model, capacity, proposer)


def compile_here(deployment: Deployment, step: str) -> CompiledStep:
    started = time.monotonic()
    with programs_for(deployment) as programs:
        bucket = [each for each in programs.buckets if each.decode == (step == "decode")][-1]
        lowered = programs.lower_forward(bucket), *programs.lower_sampler(bucket.rows, bucket.width)
        later = programs.lower_speculation(lowered[0], programs.draft_lengths[-1:])
    compiled, counts = zip(*map(compile_and_count, (*lowered, *later)), strict=True)
    model, *stages = (each.memory_analysis() for each in compiled)
    program, temporary = compiled[0].as_text(), max(each.temp_size_in_bytes for each in (model, *stages))
    # The model's program takes neither the sampler's tables nor the proposer's cache and weights.
    others = max(each.alias_size_in_bytes for each in stages[: len(lowered) - 1]) + bytes_per_device(
        programs.state.drafting
    )
    arguments = model.argument_size_in_bytes + others + bytes_per_device((deployment.proposer, deployment.model.vision))
    in_place = model.alias_size_in_bytes + others
    results = sum(each.output_size_in_bytes - each.alias_size_in_bytes for each in (model, *stages))
    return CompiledStep(
        step=step,
        tokens=bucket.tokens,
        rows=bucket.rows,
        seconds=round(time.monotonic() - started, 1),
        argument_bytes=arguments,
        in_place_bytes=in_place,
        temporary_bytes=temporary,
        total_bytes=arguments + temporary + results,
        kernel_launches=hlo.kernel_launches(program),
        model=counts[0],
        sampler=sum(counts[1 : len(lowered)], ThunkCounts()),
        speculation=sum(counts[len(lowered) :], ThunkCounts()) if later else None,
        collectives=hlo.collectives(program),
        copies=hlo.copies(program, ("weights", "args[0]")),
    )


def compile_encoder(deployment: Deployment, step: str) -> CompiledStep:
    """The tower at the largest image, beside all that the engine holds meanwhile."""
    started = time.monotonic()
    with programs_for(deployment) as programs:
        assert programs.encoder is not None
        lowered = programs.encoder.lower(size := programs.encoder.buckets[-1])
    compiled, (embed, layer, *rest) = zip(*map(compile_and_count, lowered), strict=True)
    depth, program = programs.encoder.vision.config.num_layers, compiled[1].as_text()
    held = bytes_per_device((deployment.model, deployment.proposer, programs.state))
    # This counts each program's own weights a second time, which are few.
    temporary = max(
        each.argument_size_in_bytes + each.temp_size_in_bytes + each.output_size_in_bytes - each.alias_size_in_bytes
        for each in (each.memory_analysis() for each in compiled)
    )
    return CompiledStep(
        step=step,
        tokens=size // PATCHES_A_TOKEN,
        rows=1,
        seconds=round(time.monotonic() - started, 1),
        argument_bytes=held,
        in_place_bytes=bytes_per_device(programs.state),
        temporary_bytes=temporary,
        total_bytes=held + temporary,
        kernel_launches=depth * hlo.kernel_launches(program),
        model=sum([*[layer] * depth, *rest], embed),
        sampler=None,
        collectives={kind: depth * count for kind, count in hlo.collectives(program).items()},
        copies=hlo.copies(program, ("layer",)),
    )


def compile_and_count(lowered: jax.stages.Lowered) -> tuple[Any, ThunkCounts]:
    """XLA tells of its thunks only in a dump. One that the user has asked for gets a copy."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile({"xla_dump_to": folder})
        if asked := re.search(r"--xla_dump_to=(\S+)", os.environ.get("XLA_FLAGS", "")):
            shutil.copytree(folder, asked[1], dirs_exist_ok=True)
        # A program that has no graph is not listed again after the passes that make graphs.
        listings = sorted(Path(folder).glob("*.thunk_sequence*.txt"), key=lambda path: len(path.name))
        return compiled, count_thunks(listings[-1].read_text())
