"""This project, through `LLM.generate` with its default settings and MiniMax's advised sampling."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jaxtyping import Float32, Int

from benchmarks.cpu import profiling
from benchmarks.cpu.runner import Prompts, Rates
from minimax_jax import LLM, RequestOutput, SamplingParams
from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.engine.sequence import Chunk
from minimax_jax.engine.sizing import footprint
from minimax_jax.loading.prepare import prepare


class Runner:
    def __init__(self, folder: Path, compilation_cache: Path, **options: Any) -> None:
        jax.config.update("jax_compilation_cache_dir", str(compilation_cache))
        self.folder, self.llm = folder, LLM(folder, **options)

    def _generate(self, prompts: Prompts, tokens: int) -> list[RequestOutput]:
        self.llm.reset_prefix_cache()
        params = SamplingParams(temperature=1.0, top_p=0.95, top_k=40, max_tokens=tokens, ignore_eos=True)
        return self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)

    def run(self, prompts: Prompts, steps: int, time_prefill: bool = True) -> Rates:
        began = time.monotonic()
        results = self._generate(prompts, steps + 1)
        ended, first = time.monotonic(), min(result.metrics.first_token_time for result in results)
        return Rates(prompts.size / (first - began), steps * len(prompts) / (ended - first))

    def first_token_at(self, prompts: Prompts) -> float:
        self._generate(prompts, 1)
        return time.time()

    def last_logits(self, prompt: Int[np.ndarray, " length"]) -> Float32[np.ndarray, " vocab"]:
        return self.llm.logits(prompt.tolist())[-1]

    def held_bytes(self) -> tuple[int, int]:
        """The weights, and the cache with its lightning states."""
        needs = footprint(prepare(self.folder, LoadOptions()).describe(), Limits())
        return needs.weights, needs.states + needs.page * self.llm._engine.capacity.pages

    def idle_steps(self, prompts: Prompts, steps: int) -> float:
        """The share of decode steps that had ended before the host had launched the next, leaving the device idle."""
        runner, late, last = self.llm._engine.runner, [], []
        forward = runner.forward

        def watched(chunks: list[Chunk], *, decode: bool) -> None:
            before = runner.state.latest.tokens
            forward(chunks, decode=decode)
            late.extend([before.is_ready()] * (decode and any(last)))
            last[:] = [decode]

        with mock.patch.object(runner, "forward", watched):
            self._generate(prompts, steps + 1)
        return statistics.mean(late)

    def profile(self, prompts: Prompts, steps: int) -> dict[str, float]:
        """Each op's mean seconds in a decode step."""
        runner, traced = self.llm._engine.runner, []
        forward = runner.forward
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as tracing:

            def watched(chunks: list[Chunk], *, decode: bool) -> None:
                if decode and not traced:
                    jax.block_until_ready(runner.state)
                    tracing.enter_context(profiling.trace(folder))
                forward(chunks, decode=decode)
                traced.extend([runner.bucket] * decode)

            with mock.patch.object(runner, "forward", watched):
                self._generate(prompts, steps + 1)
            tracing.close()
            totals = profiling.seconds_by_op(Path(folder), runner.programs.lower_forward(traced[0]).compile().as_text())
        return {op: seconds / len(traced) for op, seconds in totals.items()}
