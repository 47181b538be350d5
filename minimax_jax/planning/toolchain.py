"""A process in which to compile for a GPU that is not there. It is a separate one, since a compiler fault aborts."""

import importlib.util
import multiprocessing
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")


def missing() -> str | None:
    """What has to be installed first, if anything."""
    if jax.__version_info__ < (0, 11, 2):
        return "jax 0.11.2 or later, and so Python 3.12 or later"
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        return "JAX's CUDA plugin (jax-cuda13-plugin and jax-cuda13-pjrt)"
    return None if find_ptxas() else "ptxas (nvidia-cuda-nvcc)"


def find_ptxas() -> str | None:
    """The ptxas of the nvidia-cuda-nvcc wheel, or else the one on PATH."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or ()
    return next((str(path) for root in roots for path in Path(root).glob("*/bin/ptxas")), shutil.which("ptxas"))


def run_apart(function: Callable[..., Result], *args: Any) -> Result:
    """Call a module-level function in a new process that touches no real GPU and no compilation cache."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_prepare) as pool:
        try:
            return pool.submit(function, *args).result()
        except BrokenProcessPool:
            raise ChildProcessError("The compiler crashed. Anything that it said is above.") from None


def _prepare() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(find_ptxas() or ""), os.environ.get("PATH", "")])
