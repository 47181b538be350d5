"""Times this project and its peers on one CPU, and prints the tables of docs/speed.md. It needs Linux.

make bench ARGS="--shapes m2 --rounds 5"
"""

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

from benchmarks.cpu import machine, report
from benchmarks.cpu.race import race
from benchmarks.cpu.scaling import demo_first_token, scaling
from benchmarks.cpu.shapes import SHAPES, write_checkpoint
from convert import CheckpointError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3, help="the turns that each implementation takes")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to see that the benchmark runs")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    shapes = [SHAPES[name] for name in options.shapes]
    if options.tiny and not (shapes := [shape.shrunk() for shape in shapes if shape.family != "demo"]):
        parser.error("the demo model is trained, so --tiny cannot shrink it")

    results, shares, limits, ticks = [], {}, [], machine.read_ticks()
    with tempfile.TemporaryDirectory(prefix="minimax-jax-bench-") as work:
        for shape in shapes:
            try:
                folder = write_checkpoint(shape, Path(work, shape.name, "weights"))
            except CheckpointError as error:
                if len(shapes) == 1:
                    raise
                print(f"The {shape.name} shape is missing: {error}")
                continue
            limits.append(machine.measure_limits())
            results.append((shape, race(shape, folder, options.rounds)))
            if shape.name == "m2":
                shares = scaling(shape, folder, options.rounds)
            shutil.rmtree(folder.parent)

        best = machine.Limits(*map(max, zip(*limits, strict=True)))
        print(f"{machine.describe()}: {best.bytes_per_second / 1e9:.1f} GB/s, {best.flops / 1e9:.0f} GFLOP/s")
        print(f"Its host took {machine.read_ticks().stolen_since(ticks):.0%} of the CPU time for other work.")
        print(f"{_versions()}{'. Tiny models: these times mean nothing' if options.tiny else ''}\n")
        print(report.speeds(results), report.settings(results), report.own_figures(results, best), sep="\n")
        print(report.profiles(results, best))
        if shares:
            print(report.table(["m2 with", "Speed"], ([name, f"{share:.2f}"] for name, share in shares.items())))
        if not options.tiny:
            print(_demo(Path(work, "first-token")))


def _versions() -> str:
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    names = ("jax", "transformers", "torch", "llama_cpp_python")
    return ", ".join(f"{name} {installed[name]}" for name in names if name in installed)


def _demo(folder: Path) -> str:
    try:
        cold, warm = demo_first_token(folder)
    except subprocess.CalledProcessError as error:
        return f"The demo model is missing: {error.stderr.decode().strip().splitlines()[-1]}"
    return f"The demo model's first token comes after {cold:.1f} s cold, and {warm:.1f} s warm."


if __name__ == "__main__":
    main()
