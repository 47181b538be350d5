"""What the check and the sweep share: their flags, the machine, and results that are saved as they come."""

import argparse
import functools
import json
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import jax

from benchmarks.gpu_check import report
from benchmarks.gpu_check.workers import Limits, Ready, Result, Task, run_tasks
from pallas_kernels import dispatch
from pallas_kernels.checking import source_digest

_MOST_WORKERS = 16  # Each holds a CUDA context, and the checks hold their arrays too.
_SECONDS_TO_FINISH = 5


def add_flags(parser: argparse.ArgumentParser, output: Path) -> None:
    parser.add_argument("--output", type=Path, default=output, metavar="DIR", help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=9, help="end within this, and skip the rest (%(default)s)")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="keep what passed in this earlier results.json")
    parser.add_argument("--interpret", action="store_true", help="with no GPU: tiny sizes, in the interpreter")


class Run:
    """`results` has each task's by its name. They are saved after each, so a run that is cut short keeps them."""

    def __init__(self, flags: argparse.Namespace) -> None:
        deadline, workers = time.monotonic() + 60 * flags.minutes - _SECONDS_TO_FINISH, len(os.sched_getaffinity(0))
        patience = (math.inf, math.inf) if flags.interpret else (300, 60)
        self._limits = Limits(min(workers, _MOST_WORKERS), *patience, deadline)
        self._setup = functools.partial(_require_device, flags.interpret)
        earlier = _read(flags.resume) if flags.resume else None
        ((_, self.machine),) = run_tasks([Task("machine", _describe_machine)], self._limits, self._setup)
        if cause := self.machine.get("failed") or self.machine.get("skipped"):
            sys.exit(f"error: {cause}")

        self.output: Path = flags.output
        self.output.mkdir(parents=True, exist_ok=True)
        self.results: dict[str, Result] = {}
        print(report.heading(self.machine), flush=True)
        if earlier and earlier["machine"] == self.machine:
            self.results = {name: result for name, result in earlier["results"].items() if report.passed(result)}
            print(f"Keeping {len(self.results)} result(s) of {flags.resume}.", flush=True)
        elif earlier:
            print(f"{flags.resume} is of another GPU, jax or kernel source, so nothing of it is kept.", flush=True)

    def execute(self, tasks: Sequence[Task], obstacle: Callable[[Task], str | None] = lambda task: None) -> None:
        """Run those that have no result yet. Ctrl-C or SIGTERM ends that early, and the caller still sums up."""
        tasks = [task for task in tasks if task.name not in self.results]
        self.results |= {task.name: {"skipped": "not reached"} for task in tasks}
        self._save()
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with closing(run_tasks(tasks, self._limits, self._setup, obstacle)) as ended:
                for task, result in ended:
                    self.results[task.name] = result
                    self._save()
                    if "skipped" not in result:
                        print(report.verdict(task.name, result), flush=True)
        except KeyboardInterrupt:
            print("Interrupted.", flush=True)
        finally:
            signal.signal(signal.SIGTERM, usual)

    def write(self, name: str, text: str) -> None:
        (partial := self.output / f"{name}.partial").write_text(text)
        partial.replace(self.output / name)

    def _save(self) -> None:
        self.write("results.json", json.dumps({"machine": self.machine, "results": self.results}, indent=1))
        self.write("report.txt", report.in_full(self.machine, self.results))


@contextmanager
def running(flags: argparse.Namespace) -> Iterator[Run]:
    """The workers inherit this environment. They share the GPU, so none takes memory before it needs it."""
    jax.config.update("jax_platforms", "cpu")  # Only the workers may hold the GPU.
    if flags.interpret:
        os.environ["JAX_PLATFORMS"] = "cpu"
        dispatch.make_room_for_the_interpreter()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as cache:
        os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        os.environ["XDG_CACHE_HOME"] = cache  # so that "auto" remembers no check from before
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache)
        yield Run(flags)


def _require_device(interpret: bool) -> None:
    """In every worker, since JAX takes the CPU whenever CUDA fails to start."""
    device = jax.devices()[0]
    if not interpret and device.platform != "gpu":
        raise RuntimeError(
            "JAX found no GPU. Check nvidia-smi, JAX_PLATFORMS and that jax[cuda13] is installed, or give --interpret "
            "to run tiny sizes on the CPU."
        )
    dispatch.narrow("pallas", device.device_kind)


def _describe_machine(_: Ready) -> Result:
    device = jax.devices()[0]
    return {
        "device": device.device_kind,
        "multiprocessors": dispatch.multiprocessors(),
        "interpreted": device.platform != "gpu",
        "jax": jax.__version__,
        "kernel_source": source_digest()[:12],
    }


def _read(path: Path) -> Result:
    try:
        earlier = json.loads(path.read_bytes())
        return {"machine": earlier["machine"], "results": dict(earlier["results"])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: Cannot resume from {path} ({error!r}). Give the results.json of an earlier run.")
