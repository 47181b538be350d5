"""Compile the engine's prefill and decode steps for the released models, at full depth, and check them against `plan`.

It needs no GPU and no weights. `--fits` prints the table of which model fits which GPUs instead.
"""

import argparse
import functools
import sys
from dataclasses import replace
from pathlib import Path

from convert.metadata import open_metadata
from minimax_jax.planning.compiling import CompiledStep, check_can_compile, compile_step, steps_of
from minimax_jax.planning.deployment import Deployment
from minimax_jax.planning.plan import Plan, make_plan

MODELS: dict[str, tuple[str, str | None, list[tuple[int, ...]]]] = {
    "M1": ("MiniMax-M1-80k", None, [(16,)]),
    "M1, `--quantize fp8`": ("MiniMax-M1-80k", "fp8", [(8,)]),
    "M2": ("MiniMax-M2", None, [(4,), (8,), (2, 3)]),
    "M2, `--quantize int4`": ("MiniMax-M2", "int4", [(2,)]),
    "M3": ("MiniMax-M3", None, [(4, 4)]),
    "M3, `--quantize int4`": ("MiniMax-M3", "int4", []),
    "M3-MXFP8": ("MiniMax-M3-MXFP8", None, [(8,)]),
    "M3.1": ("MiniMax-M3.1-Flash", None, [(8,)]),
}
"""Each one's repository, its quantization, and the H100s to compile it for: so many, or so many in so many groups."""
TABLE_GPUS = ("h100", "h200", "a100", "b200", "mi300x")


def faults(step: CompiledStep, plan: Plan, layers: int) -> list[str]:
    """What is wrong with a compiled step. The embedding and the logits have a collective each."""
    most = 3 if plan.data_parallel_size == 1 else 5 if step.step == "decode" else 6
    checks = {
        "does not fit": step.total_bytes <= plan.usable_bytes_per_device,
        "is over 5% from the plan": abs(step.total_bytes / plan.total_bytes_per_device - 1) <= 0.05,
        "has more temporaries than were set aside": step.temporary_bytes <= plan.activation_bytes_per_device,
        "has 1 GiB of temporaries": step.step != "decode" or step.temporary_bytes < 2**30,
        "does not update its caches in place": step.in_place_bytes
        >= plan.kv_bytes_per_device + plan.state_bytes_per_device,
        f"copies {step.copies[:3]}": not step.copies,
        "waits for the host": step.step != "decode" or not (step.model.host_waits or step.sampler.host_waits),
        f"has over {most} collectives a layer": sum(step.collectives.values()) <= most * layers + 2,
    }
    return [fault for fault, passed in checks.items() if not passed]


def compile_all(deployments: dict[str, Deployment]) -> bool:
    print("| Model | H100s | Step | GiB a GPU | Of the plan | Temporaries, GiB | Launches | NCCL calls | Seconds |")
    print("|---|--:|---|--:|--:|--:|--:|--:|--:|")
    problems = []
    for name, each in deployments.items():
        check_can_compile(each)
        for sizes in MODELS[name][2]:
            plan, count = make_plan(deployment := each.on(*sizes)), " groups of ".join(map(str, sizes[::-1]))
            for step in map(functools.partial(compile_step, deployment), steps_of(deployment)):
                print(
                    f"| {name} | {count} | {step.step} | {step.total_bytes / 2**30:.1f} "
                    f"| {step.total_bytes / plan.total_bytes_per_device:.1%} | {step.temporary_bytes / 2**30:.2f} "
                    f"| {step.model.launches:,} | {step.model.nccl_calls} | {step.seconds:.0f} |",
                    flush=True,
                )
                found = faults(step, plan, deployment.config.num_layers)
                problems += [f"{name} on {count}: the {step.step} step {fault}" for fault in found]
    print(*problems, sep="\n", file=sys.stderr)
    return not problems


def print_fits(deployments: dict[str, Deployment]) -> None:
    print("| Model |", " | ".join(TABLE_GPUS), "|\n|---|" + "---|" * len(TABLE_GPUS))
    for name, each in deployments.items():
        plans = [make_plan(replace(each, gpu_name=gpu).on_fewest()) for gpu in TABLE_GPUS]
        cells = (f"{plan.tensor_parallel_size} ({plan.kv_tokens // 1000:,}K)" for plan in plans)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.released_sizes", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: all of {', '.join(MODELS)}")
    parser.add_argument("--configs", type=Path, metavar="DIR", help="read DIR/MiniMax-M2.json and so on, not the Hub")
    parser.add_argument("--fits", action="store_true")
    arguments, deployments = parser.parse_args(), {}
    for name in arguments.models or MODELS:
        if name not in MODELS:
            parser.error(f"there is no model {name!r}")
        repository, quantize, _ = MODELS[name]
        metadata = open_metadata(
            arguments.configs / f"{repository}.json" if arguments.configs else f"MiniMaxAI/{repository}"
        )
        deployments[name] = Deployment(config=metadata.config, tensors=metadata.tensors, quantize=quantize)
    if arguments.fits:
        print_fits(deployments)
    elif not compile_all(deployments):
        sys.exit(1)


if __name__ == "__main__":
    main()
