"""Checking kernels against XLA in child processes, so that one that hangs or faults costs its caller only time.

A fault spoils its process's CUDA context for good, and only the end of its process stops a kernel that hangs.
"""

import contextlib
import functools
import hashlib
import importlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
from jax.typing import ArrayLike

SECONDS = 120
"""For each check, compiling included."""
# Rounding to 16 bits gives a quarter of this; a wrong mask, index or barrier gives far more.
TOLERANCE = 0.02

_CHILDREN = 4
_SOURCE = Path(__file__).parent
_PASSED, _FAILED = "check passed", "check failed: "

logger = logging.getLogger(__name__)


class Check(NamedTuple):
    """One op at one size. `sample(choice, *shapes, *step)` runs either version on the same random input."""

    op: str
    sample: Callable[..., Sequence[jax.Array]]
    shapes: tuple[Any, ...]
    """What the model decides, such as heads and dtypes, in values that JSON can hold."""
    step: tuple[int, ...]
    """What the batch decides, such as tokens and rows."""

    @property
    def group(self) -> str:
        """The checks that differ only in their step pass or fail together."""
        return json.dumps([self.op, self.sample.__name__, self.shapes])


def run_checks(checks: Iterable[Check], device: jax.Device) -> dict[str, str]:
    """The cause of each group's failure. A check that has passed before, on such a machine, is not run again."""
    passes, groups = _Passes(device), defaultdict(list)
    for check in checks:
        if check not in passes:
            groups[check.group].append(check)
    if groups:
        count = sum(map(len, groups.values()))
        logger.info("Checking the kernels against XLA at %d size(s). Later runs skip those that pass.", count)

    failures: dict[str, str] = {}
    waiting, running = deque(groups.values()), deque[_Child]()
    with contextlib.ExitStack() as cleanup:
        while waiting or running:
            while waiting and len(running) < _CHILDREN:
                running.append(_Child(waiting.popleft(), device, cleanup))
            child = running.popleft()
            passed, cause = child.wait()
            passes.add(child.checks[:passed])
            if passed < len(child.checks):
                failures[child.checks[0].group] = cause
    return failures


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """That of the worst row, so that one wrong token among thousands shows. Integers must be equal."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if np.issubdtype(expected.dtype, np.integer):
        return float((actual != expected).any())
    actual, expected = (array.reshape(len(array), -1).astype(np.float32) for array in (actual, expected))
    sizes = np.linalg.norm(expected, axis=1)
    # A row that cancels to almost nothing keeps the rounding error of its terms.
    return float(np.max(np.linalg.norm(actual - expected, axis=1) / np.maximum(sizes, 0.01 * sizes.mean() + 1e-30)))


def source_digest() -> str:
    files = sorted(_SOURCE.rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


class _Passes:
    """An empty file for each pass. A failure is not kept, since its cause may be a GPU that was full."""

    def __init__(self, device: jax.Device) -> None:
        self._folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "minimax-jax", "checked")
        gpu, self._driver = (device.device_kind, getattr(device, "core_count", None)), _driver_version()
        software = jax.__version__, jaxlib.__version__, device.client.platform_version, source_digest()
        self._machine = repr((gpu, self._driver, software))

    def __contains__(self, check: Check) -> bool:
        return os.path.exists(self._file(check))

    def add(self, checks: Iterable[Check]) -> None:
        try:
            for check in checks if self._driver else ():
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file(check).touch()
        except OSError as error:
            logger.info("The checks will run again next time, because their results cannot be kept (%s)", error)

    def _file(self, check: Check) -> Path:
        return self._folder / hashlib.sha256(f"{self._machine} {check.group} {check.step}".encode()).hexdigest()


@functools.cache
def _driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=SECONDS).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        logger.info("The checks will run again next time, because nvidia-smi does not give the driver's version")
        return None


class _Child:
    """Runs one group's checks in order, up to the first that fails."""

    def __init__(self, checks: list[Check], device: jax.Device, cleanup: contextlib.ExitStack) -> None:
        self.checks = checks
        self._output = cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        sample, steps = checks[0].sample, [check.step for check in checks]
        where = device.device_kind, device.local_hardware_id
        job = json.dumps([SECONDS, *where, sample.__module__, sample.__name__, checks[0].shapes, steps])
        environment = {name: value for name, value in os.environ.items() if not name.endswith("CLIENT_MEM_FRACTION")}
        environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        # multiprocessing would import the caller's main script again, and so run a script that has no guard.
        command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}._serve()", job]
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=self._output, stderr=subprocess.STDOUT
        )
        cleanup.callback(self._process.kill)

    def wait(self) -> tuple[int, str]:
        """How many passed, and why the next did not."""
        try:
            status = self._process.wait(SECONDS * (len(self.checks) + 2))
        except subprocess.TimeoutExpired:
            self._process.kill()
            status = -signal.SIGALRM
        self._output.seek(0)
        lines = self._output.read().splitlines()
        if status == -signal.SIGALRM:
            cause = f"the kernels did not finish in {SECONDS} s"
        else:
            ending = f"{signal.strsignal(-status)}" if status < 0 else f"status {status}: {''.join(lines[-1:])[:300]}"
            said = (line.removeprefix(_FAILED) for line in lines if line.startswith(_FAILED))
            cause = next(said, f"the kernels crashed their process ({ending})")
        return lines.count(_PASSED), cause


def _serve() -> None:
    """The child. The alarm ends it whatever it is stuck in, even if its parent has gone."""
    seconds, kind, gpu, module, name, shapes, steps = json.loads(sys.argv[1])
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if gpu is not None:
        jax.config.update("jax_cuda_visible_devices", str(gpu))
    sample = getattr(importlib.import_module(module), name)
    for step in steps:
        signal.alarm(seconds)
        cause = _failure(kind, sample, [*shapes, *step])
        print("", _FAILED + cause if cause else _PASSED, sep="\n", flush=True)
        if cause:
            return


def _failure(kind: str, sample: Callable[..., Sequence[jax.Array]], arguments: list[Any]) -> str | None:
    try:
        if (found := jax.devices()[0].device_kind) != kind:
            return f"a second process cannot open the GPU to check them, and got {found}"
        expected, actual = (jax.device_get(sample(choice, *arguments)) for choice in ("xla", "pallas"))
        worst = np.max([relative_error(*pair) for pair in zip(actual, expected, strict=True)])
    except Exception as error:
        return f"the check failed to run ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
    return None if worst <= TOLERANCE else f"the kernels disagree with XLA (relative error {worst:.2g})"
