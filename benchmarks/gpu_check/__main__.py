"""Check the kernels and the trained hybrid on the GPU at hand, then time the engine's step and each op."""

import argparse
import sys
from pathlib import Path

from benchmarks.gpu_check import report
from benchmarks.gpu_check.run import add_flags, running
from benchmarks.gpu_check.tasks import failed_check, in_order_of_worth


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--only", action="append", metavar="TEXT", help="run what has this in its name; may repeat")
    add_flags(parser, Path("build/gpu-check"))
    flags = parser.parse_args()
    every = in_order_of_worth(flags.interpret)
    chosen = [task for task in every if any(text in task.name for text in flags.only or [""])]
    if not chosen:
        sys.exit(f"error: No case has {' or '.join(map(repr, flags.only))} in its name.")
    if any(task.name.startswith("op ") for task in chosen):
        chosen = [task for task in every if task in chosen or task.name == report.LIMITS]

    with running(flags) as run:
        run.execute(chosen, obstacle=lambda task: failed_check(task, every, run.results))
    print(f"\n{report.summary(run.machine, run.results)}\nreport.txt and results.json are in {run.output}")
    sys.exit(0 if all(map(report.passed, run.results.values())) else 1)


if __name__ == "__main__":
    main()
