"""Check every kernel against XLA and a model of each family end to end, then time each op beside XLA and its peers."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import jax

from benchmarks.gpu_check import measuring, report
from benchmarks.gpu_check.cases import OPS, cases
from benchmarks.gpu_check.models import MODELS, check_model
from benchmarks.gpu_check.workers import Result, Task, run_tasks
from pallas_kernels.dispatch import make_room_for_the_interpreter

# Workers that share the GPU take memory as they need it. The one that times leaves a third of it to PyTorch.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
TIMING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.65"}


class Run:
    """Prints each result and saves it at once, so that a run that is cut short keeps what it had."""

    def __init__(self, output: Path, deadline: float, machine: Result) -> None:
        self.output, self.deadline, self.machine = output, deadline, machine
        self.results: dict[str, dict[str, Result]] = {"checks": {}, "timings": {}}
        output.mkdir(parents=True, exist_ok=True)
        (output / "report.txt").write_text("")
        self.say(report.heading(machine))

    def say(self, *lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        with (self.output / "report.txt").open("a") as file:
            print(*lines, sep="\n", file=file)

    def record(self, part: str, name: str, result: Result) -> None:
        self.results[part][name] = result
        self.say(*report.lines(name, result))
        (self.output / "results.json").write_text(json.dumps({"machine": self.machine} | self.results, indent=1))

    def check(self, only: str) -> None:
        """In parallel, compiling the released sizes meanwhile. The interpreter checks its sizes as it times them."""
        tasks = [Task(name, check_model, (name,)) for name in MODELS]
        if not self.machine["interpreted"]:
            for function, sizes in [(measuring.check, "tiny"), (measuring.precompile, "released")]:
                tasks += [Task(case.name, function, (op, sizes, case.name)) for op in OPS for case in cases(op, sizes)]
        tasks = [task for task in tasks if only in task.name]
        halfway = self.deadline if self.machine["interpreted"] else (time.monotonic() + self.deadline) / 2
        workers = max(1, min(8, (os.cpu_count() or 1) // 2))
        for task, result in run_tasks(
            tasks, workers=workers, patience=self.patience, deadline=halfway, environment=SHARING
        ):
            if task.function is not measuring.precompile:  # What fails to compile fails again when it is timed.
                self.record("checks", task.name, result)

    def time(self, only: str) -> None:
        """One at a time, those with a target first."""
        sizes = "tiny" if self.machine["interpreted"] else "released"
        chosen = {case.name: (op, case) for op in OPS for case in cases(op, sizes) if only in case.name}
        tasks = [Task(name, measuring.check_and_time, (op, sizes, name)) for name, (op, _) in chosen.items()]
        tasks.sort(key=lambda task: not (chosen[task.name][1].target_ms or chosen[task.name][1].target_bandwidth))
        for task, result in run_tasks(
            tasks, workers=1, patience=self.patience, deadline=self.deadline, environment=TIMING
        ):
            self.record("timings", task.name, report.rate(chosen[task.name][1], result, self.machine))

    @property
    def patience(self) -> float:
        return 300 if self.machine["interpreted"] else 90


def find_machine(deadline: float) -> Result:
    jax.config.update("jax_platforms", "cpu")  # Only the workers may hold the GPU.
    task = Task("machine", measuring.machine)
    ((_, machine),) = run_tasks([task], workers=1, patience=120, deadline=deadline, environment=SHARING)
    if cause := machine.get("failed") or machine.get("skipped"):
        sys.exit(f"error: {cause}")
    return machine


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names contain this")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=7.5, help="skip what is left after this (%(default)s)")
    arguments = parser.parse_args()
    make_room_for_the_interpreter()
    deadline = time.monotonic() + 60 * arguments.minutes

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as cache:
        os.environ |= {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        run = Run(arguments.output, deadline, find_machine(deadline))
        run.check(arguments.only)
        run.time(arguments.only)

    results = [result for part in run.results.values() for result in part.values()]
    if not results:
        sys.exit(f"error: No case has {arguments.only!r} in its name.")
    failed, skipped = (sum(key in result for result in results) for key in ("failed", "skipped"))
    run.say(f"{len(results) - failed - skipped} passed, {failed} failed, {skipped} skipped.")
    print(f"Saved in {arguments.output}")
    sys.exit(1 if failed or skipped else 0)


if __name__ == "__main__":
    main()
