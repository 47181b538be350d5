"""Compile all that `serve` needs for a model on GPUs, and say what it cost. It needs no GPU and no weights."""

import argparse
import os

from convert.metadata import open_metadata
from minimax_jax.config.engine import LoadOptions
from minimax_jax.planning.compiling import check_can_compile, programs_for
from minimax_jax.planning.deployment import Deployment
from minimax_jax.planning.toolchain import run_apart


def cpu_seconds() -> float:
    """With those of ptxas, which is another process."""
    return sum(os.times()[:4])


def compile_all(deployment: Deployment) -> None:
    with programs_for(deployment) as programs:
        started = cpu_seconds()
        for index, lowered in enumerate(programs.lower_all()):
            lowered.compile()
            if index < len(programs.buckets):
                print(f"{programs.buckets[-1 - index]}: {cpu_seconds() - started:.0f} s so far", flush=True)
        print(f"With scoring and the sampler: {cpu_seconds() - started:.0f} s of CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("model", nargs="?", default="MiniMaxAI/MiniMax-M2", help="a Hub id, a folder or a config.json")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--tensor-parallel-size", type=int, default=8)
    arguments = parser.parse_args()
    metadata, options = open_metadata(arguments.model), LoadOptions(tensor_parallel_size=arguments.tensor_parallel_size)
    deployment = Deployment(config=metadata.config, tensors=metadata.tensors, gpu_name=arguments.gpu, options=options)
    check_can_compile(deployment)
    run_apart(compile_all, deployment)


if __name__ == "__main__":
    main()
