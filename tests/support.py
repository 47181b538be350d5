"""Shorthand that the tests of the model and the engine share."""

import contextlib
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from minimax_jax import LLM, SamplingParams

SMALL = {"dtype": "float32", "tensor_parallel_size": 1, "max_model_len": 512, "max_num_seqs": 4}
SMALL |= {"max_num_batched_tokens": 64}
SMALL_FLAGS = [word for name, value in SMALL.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def exhaustive(*cases):
    """Cases for `parametrize` that only `.ci/run --all` runs. A tuple gives several arguments."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]


def small_llm(folder, **options):
    """An engine in float32 on one device, with few shapes to compile."""
    return LLM(folder, **(SMALL | options))


def greedy(max_tokens, **options):
    return SamplingParams(**({"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | options))


def random_prompts(lengths, seed=0):
    random = np.random.RandomState(seed)
    return [{"prompt_token_ids": random.randint(0, 256, length).tolist()} for length in lengths]


def token_ids(results):
    return [result.outputs[0].token_ids for result in results]


def solo(llm, prompts, params):
    """Each request by itself, with nothing left over from another."""
    return [llm.reset_prefix_cache() or llm.generate(one, each)[0] for one, each in zip(prompts, params, strict=True)]


def logits_by_phase(llm, tokens, prefilled):
    """The logits after each token: the first `prefilled` in one prefill, and the rest decoded one by one."""
    logits = []
    sequence = llm._requests.scored(tokens, prefilled, logits)
    for _ in llm._engine.run([sequence]):
        sequence.max_chunk = 1
    return np.stack(logits)


def assert_nothing_is_held(allocator):
    for pool in (allocator.pages, allocator.slots, allocator.snapshots):
        assert sorted([*pool.free, *pool.idle]) == list(pool.places)


def relative_errors(actual, expected):
    """The relative L2 error of each position's logits."""
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program lowered in the block, whether or not a cache then holds it."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def run_python(*arguments, stdin="", **environment):
    """Run Python in a new process. A variable given as None is unset."""
    variables = {name: value for name, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, input=stdin, env=variables, capture_output=True, encoding="utf-8")
