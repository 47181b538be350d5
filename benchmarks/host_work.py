"""What the host does for a decode step of 64 sequences at a context of 128K: its time, and the bytes that it sends.

The engine, the sampler and the text of the replies are real. The model has M2's depth, so its program takes as many
arrays as M2's, but that program is swapped for one that computes nothing: a CPU could not attend to so long a context.
The time is that of the engine's thread, so it counts launching each program and not waiting for it.
"""

import argparse
import json
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_check import configs
from minimax_jax import LLM, SamplingParams
from minimax_jax.engine.worker.steps import Forwarded

SEQUENCES, CONTEXT, STEPS = 64, 131072, 300
_NARROW = {"num_hidden_layers": 62, "num_attention_heads": 8, "num_key_value_heads": 8, "num_local_experts": 8}
_NARROW |= {"head_dim": 16, "rotary_dim": 8, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 256}


@dataclass
class Cost:
    seconds: float = 0
    launching: float = 0
    """The part of them that JAX takes to launch programs, which grows with their number of arrays."""
    sent: int = 0


def idle_engine(devices: int, sequences: int, longest: int) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(configs.M2 | _NARROW))
        # Room for one sequence's pages, most of which the others share. They are never touched.
        sizes: Any = {"max_model_len": longest, "max_num_seqs": sequences, "tensor_parallel_size": devices}
        room = (longest + sequences * (STEPS + 256)) * 62 * 2 * 8 * 16 * 2 // devices
        llm = LLM(path, load_format="dummy", dtype="bfloat16", kv_cache_memory_bytes=room, **sizes)
    programs = llm._engine.runner.programs
    own = programs.state.page_table.sharding

    def forward(
        weights: Any, caches: Any, table: Any, latest: Any, tokens: Any, rows: Any, _: None, decode: bool
    ) -> Any:
        # A CPU would run a program with no arithmetic at all on the thread that launches it.
        logits = jnp.sin(rows[:, 2:3] * jnp.arange(256.0))
        return caches, table, Forwarded(logits, jnp.zeros((len(tokens), 128)), rows), {}

    out = jax.tree.map(lambda array: array.sharding, programs.state.caches), own, own, own
    programs.forward = jax.jit(
        forward, static_argnames="decode", donate_argnums=(1, 2), keep_unused=True, out_shardings=out
    )
    return llm


def measure(devices: int, sequences: int = SEQUENCES, context: int = CONTEXT, steps: int = STEPS) -> list[Cost]:
    llm, rng = idle_engine(devices, sequences, context + 2 * STEPS), np.random.default_rng(0)
    engine, shared = llm._engine, rng.integers(32, 127, context - 128).tolist()
    params = SamplingParams(top_k=40, top_p=0.95, max_tokens=None, ignore_eos=True)
    llm.generate({"prompt_token_ids": shared}, SamplingParams(max_tokens=1))
    for count in rng.integers(2, 128, sequences):
        prompt = {"prompt_token_ids": shared + rng.integers(32, 127, count).tolist()}
        engine.balancer.add(llm._requests.completion("The prompt", prompt, params).sequences[0])
    while len(engine.step()) < sequences:
        pass

    costs, lead = list[Cost](), engine.runner._lead

    def counted(program: str, *arrays: np.ndarray) -> Any:
        started, result = time.thread_time(), lead(program, *arrays)
        costs[-1].launching += time.thread_time() - started
        costs[-1].sent += sum(array.nbytes for array in arrays)
        return result

    engine.runner._lead = counted
    for _ in range(steps):
        costs.append(Cost())
        started, gained = time.thread_time(), engine.step()
        costs[-1].seconds = time.thread_time() - started
        assert len(gained) == sequences
        jax.block_until_ready(engine.runner.state.latest)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_work", description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="CPU devices, each of which adds to a launch")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices := parser.parse_args().devices)
    costs = measure(devices)
    own = statistics.median(1000 * (each.seconds - each.launching) for each in costs)
    launching = statistics.median(1000 * each.launching for each in costs)
    print(f"Median ms a step: {own:.2f} to schedule, pack and read, and {launching:.2f} in JAX's launches")
    print(f"At most {max(each.sent for each in costs):,} bytes sent")


if __name__ == "__main__":
    main()
