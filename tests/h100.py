"""Compile for H100s on a machine that has none, and report what ptxas made of each Mosaic kernel.

def check():
    mesh = jax.sharding.Mesh(np.array(h100.devices("1x1x8")), ("heads",))
    report = h100.build(jax.jit(step), *shapes_sharded_over(mesh))
    assert not any(kernel.spilled_bytes for kernel in report.kernels)

@pytest.mark.h100
def test_step_compiles():
    h100.isolated(check)
"""

import dataclasses
import importlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import pytest

from minimax_jax.planning import toolchain
from minimax_jax.planning.gpus import GPUS, stand_ins

REQUIRE = "MINIMAX_JAX_REQUIRE_H100_COMPILE"
MEMORY_BYTES = GPUS["h100"].memory
SHARED_BYTES_PER_SM = GPUS["h100"].shared_kibibytes * 1024
SHARED_BYTES_RESERVED_PER_BLOCK = 1024


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    wgmma: bool
    serialised: bool  # ptxas had to wait after every wgmma instruction
    warpgroups: int
    traded_registers: dict[str, int]  # what `setmaxnreg` asks for, under "inc" and "dec"


@dataclasses.dataclass(frozen=True)
class Report:
    compiled: jax.stages.Compiled
    kernels: list[Kernel]


def devices(topology: str = "1x1x1", gpu: str = "h100") -> list[jax.Device]:
    """Compile-only H100s. The topology is slices x hosts x GPUs per host, so "1x2x8" gives sixteen."""
    return stand_ins(GPUS[gpu], math.prod(map(int, topology.split("x"))))


def build(jitted, *args, **kwargs) -> Report:
    """Compile a jitted function whose arguments are ShapeDtypeStructs with a NamedSharding over `devices`.

    A process compiles each distinct kernel once, so a kernel is listed only in the first report that needs it.
    """
    mesh = next(leaf.sharding.mesh for leaf in jax.tree.leaves((args, kwargs)) if getattr(leaf, "sharding", None))
    with (
        tempfile.TemporaryDirectory() as dump,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=dump),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        compiled = jitted.lower(*args, **kwargs).compile()
        return Report(compiled, [_assemble(ptx) for ptx in sorted(Path(dump).glob("*.ptx"))])


def need_compiler() -> None:
    """Skip the test if the compiler is not installed, or fail it if REQUIRE is 1."""
    if missing := toolchain.missing():
        (pytest.fail if os.environ.get(REQUIRE) == "1" else pytest.skip)(f"compiling for an H100 needs {missing}")


def isolated(function, *args):
    """Call a module-level function in a new process, since a failed compiler check aborts Python.

    Arguments and result travel as JSON.
    """
    need_compiler()
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        module = sys.modules[function.__module__].__spec__.name  # Its real name, even under `python -m`.
        command = [sys.executable, "-m", __name__, module, function.__name__, json.dumps(args), result]
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "XLA_FLAGS": "",  # The other tests turn optimisation down.
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "PATH": os.pathsep.join([str(Path(toolchain.find_ptxas()).parent), os.environ.get("PATH", "")]),
        }
        run = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
        if run.returncode:
            pytest.fail(f"{function.__name__} exited with {run.returncode}:\n{run.stderr[-6000:]}", pytrace=False)
        return json.loads(result.read_text())


def _assemble(ptx: Path) -> Kernel:
    command = [
        toolchain.find_ptxas(),
        "--verbose",
        "--gpu-name",
        "sm_90a",
        ptx,
        "--output-file",
        ptx.with_suffix(".out"),
    ]
    log, source = subprocess.run(command, capture_output=True, text=True, check=True).stderr, ptx.read_text()
    assert not re.search("setmaxnreg.*ignored", log), log
    passes = ptx.with_suffix(".mlir-passes.log").read_text()
    return Kernel(
        name=re.search(r"\.entry (\w+)", source)[1].removesuffix("_mosaic_gpu_kernel").lstrip("_"),
        registers=int(re.search(r"Used (\d+) registers", log)[1]),
        spilled_bytes=int(re.search(r"(\d+) bytes spill stores", log)[1]),
        shared_bytes=int(re.search(r"dynamic_shared_memory_size %c(\d+)_i32", passes)[1]),
        wgmma="wgmma.mma_async" in source,
        serialised="serialized" in log,
        warpgroups=int(re.search(r"\.(?:max|req)ntid (\d+)", source)[1]) // 128,
        traded_registers={
            action: int(count) for action, count in re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", source)
        },
    )


if __name__ == "__main__":
    module, name, arguments, destination = sys.argv[1:]
    value = getattr(importlib.import_module(module), name)(*json.loads(arguments))
    Path(destination).write_text(json.dumps(value))
