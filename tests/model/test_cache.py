"""Making the cache takes no memory but the cache's own."""

import jax
import pytest

from minimax_jax import LLM
from minimax_jax.engine.worker import runner
from tests.support import greedy, run_python, small_llm

# The kernel's own record of the peak, which `getrusage` would inherit from the process that started this one.
MEASURE = """
import re, jax, numpy as np
from minimax_jax.model.cache import allocate
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "heads")
def pages(count):
    return jax.ShapeDtypeStruct((count, 2, 128, 128), "float32", sharding=jax.NamedSharding(mesh, jax.P(None, "heads")))
jax.block_until_ready(allocate(pages(1)))
before = peak()
cache = jax.block_until_ready(allocate([pages(2048)] * 2))
print((peak() - before) / sum(array.nbytes for array in cache))
"""


def test_making_the_cache_never_holds_more_than_the_cache():
    """One copy of one of its two arrays would make this 1.5."""
    run = run_python("-c", MEASURE)
    assert run.returncode == 0, run.stderr
    assert 0.9 < float(run.stdout) < 1.1


@pytest.fixture
def compiled():
    """A list that gains the name of each program that is compiled, or read from the compilation cache."""
    names = []

    def listen(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def test_where_xla_autotunes_the_steps_are_compiled_before_the_cache_is_made(checkpoint, monkeypatch, compiled):
    reserve = runner.reserve
    monkeypatch.setattr(LLM, "_compiles_ahead", lambda _: True)
    jax.clear_caches()
    monkeypatch.setattr(runner, "reserve", lambda described: compiled.append("cache") or reserve(described))
    llm = small_llm(checkpoint("head128"), tensor_parallel_size=2, max_num_seqs=1, max_num_batched_tokens=32)
    steps = ["jit(forward_step)", "jit(forward_step)", "jit(rate)", "jit(sample)", "jit(score)", "jit(truncate)"]
    llm.generate("Hello", greedy(2, prompt_logprobs=1))
    llm.warm_up()
    events = [name for name in compiled if name in (*steps, "cache")]
    assert (sorted(events[:-1]), events[-1]) == (steps, "cache")


def test_a_cache_that_is_replaced_is_freed_first(checkpoint, monkeypatch):
    engine, reserve, alive = small_llm(checkpoint("head128"))._engine, runner.reserve, []
    old = jax.tree.leaves(engine.runner.state)
    old[0].delete()
    monkeypatch.setattr(
        runner, "reserve", lambda described: alive.append(sum(not x.is_deleted() for x in old)) or reserve(described)
    )
    engine.runner.recover()
    assert alive == [0]
