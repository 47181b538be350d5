"""Kills conversions with SIGKILL at seeded random moments, and resumes them.

Each conversion is a fork of this process, which has imported everything and started no thread.
"""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import orbax.checkpoint.experimental.v1  # noqa: F401

from convert import convert_checkpoint
from convert.orbax import layout

layout.PIECE_BYTES = 2**15
forks = multiprocessing.get_context("fork")


def run(source, destination, quantize, fatal_step=None) -> tuple[int, int, int]:
    """The exit status, the steps begun, and the bytes resumed. A step is any thread's use of a path in the destination.

    Counting steps in place of seconds spreads the kills over every phase, however fast the machine is.
    """
    begun, resumed, steps = forks.RawValue("q", 0), forks.RawValue("q", -1), itertools.count(1)

    def watch(event, arguments):
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            path = str(arguments[0])
            # Orbax's scratch folder would take most of the steps.
            if path.startswith(str(destination)) and "/checkpoint" not in path.removeprefix(str(destination)):
                begun.value = step = next(steps)
                if step == fatal_step:
                    os.kill(os.getpid(), signal.SIGKILL)

    def note(done, total):
        if resumed.value < 0:
            resumed.value = done

    def convert():
        sys.addaudithook(watch)
        convert_checkpoint(source, destination, quantize=quantize, progress=note)

    process = forks.Process(target=convert)
    process.start()
    process.join()
    return process.exitcode, begun.value, resumed.value


def main(source: Path, root: Path, kills: int) -> None:
    """Leaves the uninterrupted results, and for each kill what it left and what was made of that."""
    steps = {quantize: run(source, root / f"whole-{quantize}", quantize)[1] for quantize in (None, "fp8")}
    for seed, quantize in zip(range(kills), itertools.cycle(steps)):
        destination, partial = root / f"{seed}-resumed", root / f"{seed}-resumed.partial"
        # One kill falls in each equal stretch of the run. The last two steps follow the rename that ends it.
        step = 2 + int((seed + random.Random(seed).random()) / kills * (steps[quantize] - 3))
        killed = run(source, destination, quantize, step)[0]
        appeared = destination.exists()
        if partial.exists():
            shutil.copytree(partial, root / f"{seed}-left.partial")
        status, _, resumed = run(source, destination, quantize)
        outcome = {"killed": killed, "appeared": appeared, "status": status, "resumed": resumed}
        print(json.dumps({"seed": seed, "quantize": quantize, **outcome}), flush=True)
