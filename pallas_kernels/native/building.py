"""Compiling the kernels, once for each width of vector. The package's build runs this file, which needs only jaxlib."""

import hashlib
import importlib.metadata
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent


class Target(NamedTuple):
    name: str
    lanes: int
    features: tuple[str, ...]
    """As both the compiler and Linux name them."""


_AVX2 = ("avx2", "fma", "f16c")
TARGETS = (Target("AVX-512", 16, (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")), Target("AVX2", 8, _AVX2))
"""The widest first."""


class BuildError(RuntimeError):
    """The kernels cannot be compiled here."""


def library_path(target: Target) -> Path:
    """Named after its sources, so that a checkout never runs what was built from others."""
    sources = sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cc")])
    return FOLDER / f"{target.name}-{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:12]}.so"


def _jaxlib() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution("jaxlib")
    except importlib.metadata.PackageNotFoundError:
        raise BuildError("jaxlib, which has XLA's headers, is not installed") from None


def compile_library(target: Target, output: Path, options: Sequence[str] = ("-O3",)) -> None:
    command = [*shlex.split(os.environ.get("CXX", "g++")), "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden"]
    command += ["-ffp-contract=fast", "-Wno-psabi", f"-DLANES={target.lanes}", *(f"-m{x}" for x in target.features)]
    command += ["-isystem", str(_jaxlib().locate_file("jaxlib/include")), *options]
    try:
        subprocess.run([*command, FOLDER / "handlers.cc", "-o", output], check=True, capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"the compiler did not start ({error})") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} failed. {error.stderr[:2000]}") from error


def build() -> list[Path]:
    """Every target's library, in this folder. Those of other sources, or another jaxlib's headers, are replaced."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise BuildError("they are written for Linux on x86-64")
    paths, stamp = list(map(library_path, TARGETS)), FOLDER / f"jaxlib-{_jaxlib().version}.stamp"
    current = {stamp, *paths} if stamp.exists() else set()
    for stale in {*FOLDER.glob("*.so"), *FOLDER.glob("*.stamp")} - current:
        stale.unlink()
    stamp.touch()

    def make(target: Target, path: Path) -> None:
        if not path.exists():
            compile_library(target, partial := path.with_suffix(f".{os.getpid()}.partial"))
            partial.replace(path)

    with ThreadPoolExecutor() as pool:
        list(pool.map(make, TARGETS, paths))
    return paths


if __name__ == "__main__":
    try:
        print(*build(), sep="\n")
    except BuildError as error:
        sys.exit(f"error: The CPU kernels cannot be compiled: {error}")
