"""This project against itself: what quantized weights, more experts and a longer allowed context cost."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.cpu.race import SHORT_PROMPT, STEPS, prompts_for
from benchmarks.cpu.runner import Worker
from benchmarks.cpu.shapes import Shape
from convert import convert_checkpoint


def scaling(shape: Shape, folder: Path, rounds: int) -> dict[str, float]:
    """Each variant's speed as a share of its baseline's, on one short request, the two taking turns."""
    cache, fp8 = folder.with_name("compiled"), folder.with_name("fp8")
    convert_checkpoint(folder, fp8, quantize="fp8")

    def random(experts: int) -> Worker:
        config = folder.with_name(f"experts-{experts}.json")
        config.write_text(json.dumps(shape.changed(num_local_experts=experts).raw))
        return Worker("ours", config, cache, load_format="dummy")

    def share(variant: Worker, baseline: Worker, whole_request: bool = False) -> float:
        def speed(worker: Worker) -> float:
            prefill, decode = worker("run", prompts_for(shape, 1, SHORT_PROMPT), STEPS)
            return 1 / (SHORT_PROMPT / prefill + STEPS / decode) if whole_request else decode

        with variant, baseline:
            # The first turn compiles.
            return statistics.median([speed(variant) / speed(baseline) for _ in range(2 * rounds + 1)][1:])

    experts = shape.config.num_experts
    return {
        "FP8 weights, decoding": share(Worker("ours", fp8, cache), Worker("ours", folder, cache)),
        "Four times the experts, decoding": share(random(4 * experts), random(experts)),
        "`max_model_len` of 128K against 4K, the whole request": share(
            *(Worker("ours", folder, cache, max_model_len=length) for length in (2**17, 2**12)), whole_request=True
        ),
    }


def demo_first_token(folder: Path) -> list[float]:
    """Seconds from starting `generate` on the demo model to its first text: once cold, then the median of three."""
    command = [sys.executable, "-m", "minimax_jax"]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    subprocess.run([*command, "demo", "--output", folder], check=True, capture_output=True, stdin=subprocess.DEVNULL)

    def once() -> float:
        began = time.perf_counter()
        arguments = [*command, "generate", folder / "orbax", "--prompt", "Name a city.", "--max-tokens", "4"]
        with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout
            os.read(process.stdout.fileno(), 1)
            seconds, (_, errors) = time.perf_counter() - began, process.communicate()
        if process.returncode:
            raise RuntimeError(errors.decode())
        return seconds

    return [once(), statistics.median(once() for _ in range(3))]
