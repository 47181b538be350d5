"""Whole models through the engine: the trained hybrid's answers, and small random ones against float32."""

import contextlib
import json
import logging.handlers
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.gpu_check import clock, configs, steps
from benchmarks.gpu_check.workers import Ready, Result
from convert.padding import pad_checkpoint
from minimax_jax import LLM, SamplingParams, load
from minimax_jax.config.engine import Limits
from minimax_jax.demo import SMALL_HYBRID
from minimax_jax.engine.sizing import fit
from minimax_jax.loading.kernels import choose_kernels
from pallas_kernels import dispatch

MODELS: dict[str, tuple[dict[str, Any], dict[str, Any], float]] = {
    "hybrid, bfloat16": (configs.HYBRID, {}, 0.03),
    "M2, FP8 blocks and activations": (configs.M2, {"fp8_activations": True}, 0.09),
    "M3, MXFP8 and NVFP4, FP8 cache": (configs.M3, {"kv_cache_dtype": "fp8"}, 0.04),
}
"""Each one's config, its options, and the median error in its logits that always passes."""

ANSWERS = {
    ("A7 K3", "OK.", "Which seat in K?"): "K3",
    ("What is the capital of France?",): "The capital of France is Paris.",
    ("What is 7+5?",): "7+5 is 12.",
}


def check_answers(ready: Ready) -> Result:
    """With default kernels, as a user runs it. On a GPU the questions run as one batch."""
    asked = list(ANSWERS)[: None if clock.on_gpu() else 1]
    sizes: Any = {"max_model_len": 128, "max_num_seqs": len(asked), "max_num_batched_tokens": 32}
    chats = [[{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(each)] for each in asked]
    with tempfile.TemporaryDirectory() as folder, _choices_of_auto() as result:
        llm = LLM(pad_checkpoint(SMALL_HYBRID, Path(folder, "padded")), tensor_parallel_size=1, **sizes)
        ready()
        replies = [each.outputs[0].text for each in llm.chat(chats, SamplingParams(temperature=0, max_tokens=32))]
    wrong = {} if replies == [ANSWERS[each] for each in asked] else {"failed": f"it answered {replies}"}
    return {"note": " ".join(replies)} | wrong | result


def check_auto(ready: Ready, name: str) -> Result:
    """The check that "auto" makes at start-up, for a released model's shapes and the engine's smallest steps."""
    model = steps.describe(configs.one_share(configs.FAMILIES[name], ("softmax",)), "auto")
    capacity = fit(model, Limits(max_model_len=steps.CONTEXT, max_num_seqs=1, max_num_batched_tokens=32), None)
    started = time.monotonic()
    with _choices_of_auto() as result:
        choose_kernels(model, capacity)
        seconds = time.monotonic() - started
        steps.compile_step(model, steps.Step(1, 1, steps.CONTEXT))
    ready()
    return {"note": f"checked in {seconds:.0f} s, on busy cores"} | result


def check_model(ready: Ready, name: str) -> Result:
    """The kernels in bfloat16 against XLA in float32, on the same weights, in chunked prefill and in decode.

    The options have an error of their own, so the kernels also pass within 1.5 times XLA's error under the same ones.
    """
    config, options, tolerance = MODELS[name]
    length, chunk, decoded = (700, 128, 400) if clock.on_gpu() else (16, 16, 3)
    tokens = np.random.default_rng(0).integers(0, 256, length).tolist()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        shared: Any = {"load_format": "dummy", "tensor_parallel_size": 1}
        exact = np.asarray(load(path, dtype="float32", kernels="xla", **shared)(np.array([tokens]))[0])
        shared |= {"dtype": "bfloat16", "max_model_len": 1024, "max_num_seqs": 1, "max_num_batched_tokens": chunk}
        ours, xla = (LLM(path, kernels=each, **shared, **options) for each in ("pallas", "xla"))
    ready()

    def median_error(llm: LLM, count: int, chunk_size: int) -> float:
        gap = llm.logits(tokens[:count], chunk_size) - exact[:count]
        return float(np.median(np.linalg.norm(gap, axis=1) / np.linalg.norm(exact[:count], axis=1)))

    errors = {"prefill": median_error(ours, length, chunk), "decode": median_error(ours, decoded, 1)}
    xla_error = median_error(xla, length, chunk)
    limit = max(tolerance, 1.5 * xla_error)
    result: Result = {"error": float(np.max(list(errors.values()))), "errors": errors, "xla_error": xla_error}
    return result if result["error"] <= limit else result | {"failed": f"errors of {errors}, over {limit:.3f}"}


@contextlib.contextmanager
def _choices_of_auto() -> Iterator[Result]:
    """Gains what "auto" chose in the block, and fails if any op went to XLA. A CPU passes for a Hopper GPU."""
    result: Result = {}
    dispatch.logger.setLevel(logging.INFO)
    dispatch.logger.addHandler(log := logging.handlers.BufferingHandler(capacity=1000))
    as_hopper = mock.patch.object(dispatch, "_device_obstacle", return_value=None)
    with contextlib.nullcontext() if clock.on_gpu() else as_hopper:
        yield result
    result["choices"] = choices = [record.getMessage() for record in log.buffer]
    if fallbacks := [choice for choice in choices or ["no op chose"] if ": Pallas" not in choice]:
        result["failed"] = "; ".join(fallbacks)
