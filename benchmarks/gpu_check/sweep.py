"""Time each tile size's other values on a GPU, at one device's share of eight, and write the best as a patch."""

import argparse
import dataclasses
import difflib
import importlib
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from benchmarks.gpu_check import measuring, report
from benchmarks.gpu_check.cases import Sizes, cases
from benchmarks.gpu_check.run import add_flags, running
from benchmarks.gpu_check.workers import Ready, Result, Task

OPS = ("lightning", "attention", "sparse", "matmul")
"""Those that have tile sizes."""
LEAST_GAIN = 0.02
"""A smaller gain may be noise."""
PATCH = "tiles.patch"


class Trial(NamedTuple):
    """One size changed, or none, and the tasks that time it on the cases that depend on that size."""

    op: str
    timed_by: str
    change: dict[str, int]
    tasks: list[Task]

    def ms(self, results: Mapping[str, Result]) -> float | None:
        """The geometric mean of their times, unless one is missing or gave a wrong result."""
        found = [results.get(task.name, {}) for task in self.tasks]
        if all("pallas" in result for result in found):
            return statistics.geometric_mean(result["pallas"]["ms"] for result in found)
        return None


def table(op: str) -> ModuleType:
    return importlib.import_module(f"pallas_kernels.{op}.tiles")


def trials(op: str, sizes: Sizes) -> Iterator[Trial]:
    """For each kind of case, the sizes as they are and then each other value of each size."""
    changes: dict[str, list[dict[str, int]]] = defaultdict(lambda: [{}])
    for field in dataclasses.fields(table(op).TILES):
        if others := [value for value in field.metadata.get("among", ()) if value != field.default]:
            changes[field.metadata["timed_by"]] += [{field.name: value} for value in others]
    for timed_by, each in changes.items():
        names = [case.name for case in cases(op, sizes) if case.name.startswith(timed_by)]
        for change in each:
            tasks = [Task(f"op {name}, {_spell(change)}", time_with, (change, op, sizes, name), True) for name in names]
            yield Trial(op, timed_by, change, tasks)


def time_with(ready: Ready, change: Mapping[str, int], op: str, sizes: Sizes, name: str) -> Result:
    vars(table(op).TILES).update(change)
    return measuring.check_and_time(ready, op, sizes, name, with_rivals=False)


def winners(tried: Sequence[Trial], results: Mapping[str, Result]) -> Iterator[tuple[Trial, float]]:
    """The best change for each kind of case, with its gain. Two sizes that gain alone may not fit together."""
    for base in (trial for trial in tried if not trial.change):
        rivals = [(ms, trial) for trial in tried if trial.timed_by == base.timed_by and (ms := trial.ms(results))]
        if before := base.ms(results):
            ms, best = min(rivals, key=lambda rival: rival[0])
            if ms < (1 - LEAST_GAIN) * before:
                yield best, 1 - ms / before


def rewrite(source: str, sizes: Mapping[str, int]) -> str:
    for name, value in sizes.items():
        source, count = re.subn(rf"(\b{name}: int = tunable\(\s*)\d+", rf"\g<1>{value}", source)
        if count != 1:
            raise ValueError(f"expected one line that declares {name}, and found {count}")
    return source


def patch(chosen: Sequence[Trial]) -> str:
    lines: list[str] = []
    for op in dict.fromkeys(trial.op for trial in chosen):
        old, path = Path(table(op).__file__).read_text(), f"pallas_kernels/{op}/tiles.py"
        new = rewrite(old, {name: value for trial in chosen if trial.op == op for name, value in trial.change.items()})
        lines += difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{path}", f"b/{path}")
    return "".join(lines)


def _spell(change: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in change.items()) or "as it is"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check.sweep", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"among {', '.join(OPS)}; default: all")
    add_flags(parser, Path("build/sweep"))
    flags = parser.parse_args()
    if unknown := set(flags.ops) - set(OPS):
        parser.error(f"there is no op {min(unknown)!r}")
    sizes: Sizes = "tiny" if flags.interpret else "shards"
    tried = [trial for op in dict.fromkeys(flags.ops or OPS) for trial in trials(op, sizes)]

    with running(flags) as run:
        run.execute([task for trial in tried for task in trial.tasks])
    best = list(winners(tried, run.results))
    run.write(PATCH, patch([trial for trial, _ in best]))
    print(f"\n{report.heading(run.machine)}")
    for trial in tried:
        failed = any("failed" in run.results[task.name] for task in trial.tasks)
        outcome = f"{ms:.4f} ms" if (ms := trial.ms(run.results)) else "FAILED" if failed else "not reached"
        print(f"{trial.timed_by}, {_spell(trial.change)}: {outcome}")
    for trial, gain in best:
        print(f"{_spell(trial.change)} makes {trial.timed_by} {gain:.0%} faster.")
    print(f"To take those: git apply {run.output / PATCH}" if best else "No change gained.")
    sys.exit(1 if any("skipped" in result for result in run.results.values()) else 0)


if __name__ == "__main__":
    main()
