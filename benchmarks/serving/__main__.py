"""Prints the figures of docs/serving.md, in float32 and on random weights. It needs Linux.

python -m benchmarks.serving [load] [groups] [turns] [limits]
"""

import argparse
import functools
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from benchmarks.cpu.report import table
from benchmarks.cpu.shapes import SHAPES, Shape
from benchmarks.serving import limits, load
from benchmarks.serving.process import Server
from convert.io.files import read_json, write_json
from minimax_jax import LLM, RequestOutput, SamplingParams
from minimax_jax.demo import SMALL_HYBRID

REQUESTS, CONCURRENCY, SHARED = 1319, 256, 160
CONVERSATIONS, TURNS = 12, 3
CONVERSATION, REPLY, QUESTION = 4000, 32, 50
OPTIONS = {"dtype": "float32", "load_format": "dummy"}


def _config(shape: Shape, scratch: Path) -> Path:
    (path := scratch / f"{shape.family}.json").write_text(json.dumps(shape.raw))
    return path


def under_load(scratch: Path, rounds: int, groups: int = 1) -> None:
    sizes = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 512, "num_local_experts": 8}
    layers = {"num_hidden_layers": 4, "attn_type_list": [0, 0, 0, 1], "num_attention_heads": 2}
    config = _config(SHAPES["hybrid"].changed(**sizes, **layers), scratch)
    options = OPTIONS | {"max_model_len": 512}
    options |= {"tensor_parallel_size": 1, "max_num_seqs": 64 // groups, "data_parallel_size": groups}
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    llm, rows = LLM(config, **options), []
    llm.warm_up()
    with Server(config, *flags) as server:
        server.wait_until_ready()
        for seed in range(rounds):
            requests = load.make_requests(REQUESTS, SHARED, seed)
            run, began = load.drive(server, requests, CONCURRENCY), time.perf_counter()
            load.offline(llm, requests)
            alone, memory = time.perf_counter() - began, ", ".join(f"{each / 2**20:.0f}" for each in run.resident_bytes)
            errors = sum(status != 200 for status in run.statuses)
            rows.append([f"{run.seconds:.1f}", f"{alone:.1f}", f"{alone / run.seconds:.0%}", str(errors), memory])
        missed = load.missed_prefixes(server, CONVERSATIONS, TURNS)
        run.metrics.update(server.wait_until_idle())
    print(
        table(["Server, s", "`LLM.generate`, s", "Throughput", "Errors", "Resident MiB, by quarters"], rows), flush=True
    )
    if faults := load.faults(run, requests, llm) + missed:
        sys.exit("\n".join(faults))
    print("Nothing was compiled or left held, and each answer of the last round equals its solo run.")
    print(f"In {CONVERSATIONS} conversations at once, each later turn hit the whole of its prefix.\n", flush=True)


def second_turns(scratch: Path, rounds: int) -> None:
    rows = []
    for shape in SHAPES.values():
        llm, random = (
            LLM(_config(shape, scratch), **OPTIONS, max_num_seqs=1, tensor_parallel_size=1),
            np.random.default_rng(0),
        )

        def ask(tokens: list[int], llm: LLM = llm) -> RequestOutput:
            params = SamplingParams(temperature=0, max_tokens=REPLY, ignore_eos=True)
            return llm.generate({"prompt_token_ids": tokens}, params)[0]

        pairs = []
        for _ in range(rounds + 1):
            first = random.integers(256, size=CONVERSATION - REPLY).tolist()
            second = first + ask(first).outputs[0].token_ids + random.integers(256, size=QUESTION).tolist()
            warm, _ = ask(second), llm.reset_prefix_cache()
            pairs.append((ask(second), warm))
        # The first round compiles.
        cold, cached = (statistics.median(map(_to_first_token, each[1:])) for each in zip(*pairs, strict=True))
        same = "yes" if all(one.outputs == other.outputs for one, other in pairs) else "NO"
        rows.append(
            [shape.family, f"{warm.num_cached_tokens:,}", f"{cold:.2f}", f"{cached:.2f}", f"{cold / cached:.0f}", same]
        )
    print(table(["Shape", "Cached tokens", "Cold, s", "Second turn, s", "Times sooner", "Same tokens"], rows))


def _to_first_token(result: RequestOutput) -> float:
    return result.metrics.first_token_time - result.metrics.arrival_time


def at_the_limits(scratch: Path, rounds: int) -> None:
    """The small hybrid with M2's context."""
    folder = shutil.copytree(SMALL_HYBRID, scratch / "long")
    write_json(folder / "config.json", read_json(folder / "config.json") | {"max_position_embeddings": limits.CONTEXT})
    with Server(folder, "--tensor-parallel-size", 1, "--max-num-seqs", 1, "--max-num-batched-tokens", 32) as server:
        print(limits.refusals(server.wait_until_ready()), limits.growth(server, rounds), sep="\n")


PARTS: dict[str, Callable[[Path, int], None]] = {
    "load": under_load,
    "groups": functools.partial(under_load, groups=2),
    "turns": second_turns,
    "limits": at_the_limits,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if set(options.parts) - PARTS.keys() or options.rounds < 1:
        parser.error(f"the parts are {', '.join(PARTS)}, and --rounds must be at least 1")
    if "groups" in (options.parts or PARTS):
        os.environ["JAX_NUM_CPU_DEVICES"] = "2"
        jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts or PARTS:
            PARTS[name](Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
