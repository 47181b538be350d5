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
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

REQUIRE = "MINIMAX_JAX_REQUIRE_H100_COMPILE"
MEMORY_BYTES = 81_008 * 2**20
SHARED_BYTES_PER_SM = 228 * 1024
SHARED_BYTES_RESERVED_PER_BLOCK = 1024

# An H100 SXM5, as XLA's GpuTargetConfigProto.
_TARGET = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: {MEMORY_BYTES}
  memory_bandwidth: {3_350 * 10**9}
  l2_cache_size: {50 * 2**20}
  shared_memory_per_core: {SHARED_BYTES_PER_SM}
  shared_memory_per_block: {48 * 1024}
  shared_memory_per_block_optin: {SHARED_BYTES_PER_SM - SHARED_BYTES_RESERVED_PER_BLOCK}
  registers_per_core_limit: {2**16}
  registers_per_block_limit: {2**16}
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: {2**31 - 1}
  block_dim_limit_y: {2**16 - 1}
  block_dim_limit_z: {2**16 - 1}
}}
"""


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    wgmma: bool
    serialised: bool  # ptxas had to wait after every wgmma instruction


@dataclasses.dataclass(frozen=True)
class Report:
    compiled: jax.stages.Compiled
    kernels: list[Kernel]


def devices(topology: str = "1x1x1") -> list[jax.Device]:
    """Compile-only H100s. The topology is slices x hosts x GPUs per host, so "1x2x8" gives sixteen."""
    return topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology=topology).devices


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


def isolated(function, *args):
    """Call a module-level function in a new process, since a failed compiler check aborts Python.

    Arguments and result travel as JSON. Skips the test if the compiler is not installed, or fails it if REQUIRE is 1.
    """
    if missing := _missing():
        (pytest.fail if os.environ.get(REQUIRE) == "1" else pytest.skip)(f"compiling for an H100 needs {missing}")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", __name__, function.__module__, function.__name__, json.dumps(args), result]
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "XLA_FLAGS": "",  # The other tests turn optimisation down.
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "PATH": os.pathsep.join([str(Path(_ptxas()).parent), os.environ.get("PATH", "")]),
        }
        run = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
        if run.returncode:
            pytest.fail(f"{function.__name__} exited with {run.returncode}:\n{run.stderr[-6000:]}", pytrace=False)
        return json.loads(result.read_text())


def _missing() -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return "jax 0.11.2 or later"
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        return "JAX's CUDA plugin (jax-cuda13-plugin and jax-cuda13-pjrt)"
    return None if _ptxas() else "ptxas (nvidia-cuda-nvcc)"


def _ptxas() -> str | None:
    """The ptxas of the nvidia-cuda-nvcc wheel, or else the one on PATH."""
    wheels = importlib.util.find_spec("nvidia")
    found = [
        path
        for root in (wheels.submodule_search_locations if wheels else ())
        for path in Path(root).glob("*/bin/ptxas")
    ]
    return str(found[0]) if found else shutil.which("ptxas")


def _assemble(ptx: Path) -> Kernel:
    command = [_ptxas(), "--verbose", "--gpu-name", "sm_90a", ptx, "--output-file", ptx.with_suffix(".out")]
    log, source = subprocess.run(command, capture_output=True, text=True, check=True).stderr, ptx.read_text()
    passes = ptx.with_suffix(".mlir-passes.log").read_text()
    return Kernel(
        name=re.search(r"\.entry (\w+)", source)[1].removesuffix("_mosaic_gpu_kernel").lstrip("_"),
        registers=int(re.search(r"Used (\d+) registers", log)[1]),
        spilled_bytes=int(re.search(r"(\d+) bytes spill stores", log)[1]),
        shared_bytes=int(re.search(r"dynamic_shared_memory_size %c(\d+)_i32", passes)[1]),
        wgmma="wgmma.mma_async" in source,
        serialised="serialized" in log,
    )


if __name__ == "__main__":
    module, name, arguments, destination = sys.argv[1:]
    value = getattr(importlib.import_module(module), name)(*json.loads(arguments))
    Path(destination).write_text(json.dumps(value))
