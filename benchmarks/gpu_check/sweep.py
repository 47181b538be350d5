"""Try each tile size's other values on a GPU, one size at a time, and write the fastest into the op's `tiles.py`."""

import argparse
import dataclasses
import importlib
import math
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import jax

from benchmarks.gpu_check import measuring
from benchmarks.gpu_check.__main__ import TIMING, find_machine
from benchmarks.gpu_check.cases import OPS, cases
from benchmarks.gpu_check.workers import Result, Task, run_tasks

LEAST_GAIN = 0.02
"""A smaller gain may be noise."""

Sizes = dict[str, int]


def tune(tiles: object, cost: Callable[[Sizes, str], float]) -> Sizes:
    """The best value of each tunable size. `cost(sizes, timed_by)` is infinite where they give a wrong result."""
    tunables = [field for field in dataclasses.fields(tiles) if "among" in field.metadata]
    best = {field.name: field.default for field in tunables}
    for field in tunables:
        among, timed_by = field.metadata["among"], field.metadata["timed_by"]
        costs = {value: cost(best | {field.name: value}, timed_by) for value in among}
        print(field.name, *(f"{value}: {ms:.4f} ms" for value, ms in costs.items()), sep="  ", flush=True)
        if costs[fastest := min(costs, key=costs.get)] < (1 - LEAST_GAIN) * costs[field.default]:
            best[field.name] = fastest
    return best


def rewrite(source: str, sizes: Sizes) -> str:
    for name, value in sizes.items():
        source, count = re.subn(rf"(\b{name}: int = tunable\(\s*)\d+", rf"\g<1>{value}", source)
        if count != 1:
            raise ValueError(f"expected one line that declares {name}, and found {count}")
    return source


def table(op: str) -> ModuleType:
    return importlib.import_module(f"pallas_kernels.{op}.tiles")


def time_with(op: str, sizes: Sizes, name: str) -> Result:
    vars(table(op).TILES).update(sizes)
    jax.clear_caches()
    return measuring.check_and_time(op, "released", name, with_rivals=False)


def _cost(op: str, sizes: Sizes, timed_by: str) -> float:
    """The geometric mean of the times of the cases that depend on a size."""
    names = [case.name for case in cases(op, "released") if case.name.startswith(timed_by)]
    tasks = [Task(name, time_with, (op, sizes, name)) for name in names]
    times = []
    for task, result in run_tasks(tasks, workers=1, patience=90, deadline=math.inf, environment=TIMING):
        if "failed" in result:
            print(f"{sizes} fails on {task.name}: {result['failed']}")
            return math.inf
        times.append(result["pallas"]["ms"])
    return statistics.geometric_mean(times)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check.sweep", description=__doc__)
    parser.add_argument("op", choices=OPS)
    op = parser.parse_args().op
    if find_machine(math.inf)["interpreted"]:
        sys.exit("error: A sweep needs a Hopper GPU. The interpreter's times say nothing of a tile size.")
    best, path = tune(table(op).TILES, lambda sizes, timed_by: _cost(op, sizes, timed_by)), Path(table(op).__file__)
    path.write_text(rewrite(path.read_text(), best))
    print(f"{path} now has {best}")


if __name__ == "__main__":
    main()
