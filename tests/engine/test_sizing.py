import dataclasses
from types import SimpleNamespace

import pytest

from minimax_jax import LLM, InputError, runtime
from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.engine.sizing import fit, footprint, log_capacity, usable_memory
from minimax_jax.loading.prepare import prepare
from tests import tiny
from tests.support import greedy, run_python, small_llm

TOKEN_BYTES = 2 * 2 * 16 * 2
GIB = 2**30


def capacity(folder, memory, devices=1, **changes):
    limits = Limits(max_num_seqs=4, max_num_batched_tokens=64, **changes)
    return fit(prepare(folder, LoadOptions(tensor_parallel_size=devices)).describe(), limits, memory)


def test_the_cache_takes_what_requests_can_use_and_no_more_than_there_is(checkpoint):
    folder = checkpoint("hybrid")
    assert capacity(folder, None, max_model_len=200).pages == 4 * 2
    assert capacity(folder, None).pages * 128 * TOKEN_BYTES == 2 * GIB
    assert capacity(folder, None, kv_cache_memory_bytes=1000 * TOKEN_BYTES).max_model_len == 896
    one, two = (capacity(folder, GIB, devices).max_model_len for devices in (1, 2))
    assert 0.4 * GIB < one * TOKEN_BYTES < 0.5 * GIB
    assert two == pytest.approx(2 * one, rel=0.01)


def test_a_model_that_does_not_fit_is_refused(checkpoint):
    with pytest.raises(InputError, match=r"does not fit.*for weights.*Use more devices"):
        capacity(checkpoint("hybrid"), GIB // 2)


def test_default_snapshots_give_way_with_a_warning_and_those_asked_for_do_not(checkpoint, caplog):
    model, asked = (
        prepare(checkpoint("hybrid"), LoadOptions(tensor_parallel_size=1)).describe(),
        Limits(max_model_len=128),
    )
    needs = footprint(model, dataclasses.replace(asked, max_model_len=None))
    assert fit(model, asked, needs.fixed + needs.page).snapshots == 32
    tight = fit(model, asked, needs.fixed)
    assert (tight.snapshots, tight.prefix_caching) == (0, False)
    log_capacity(model, asked, tight, 1)
    assert "Prefix caching is off" in caplog.text
    with pytest.raises(InputError, match="does not fit"):
        fit(model, Limits(max_model_len=128, max_num_snapshots=32), needs.fixed)


def test_a_model_with_no_softmax_layer_needs_no_pages(tmp_path):
    llm = small_llm(tiny.write_checkpoint(tmp_path, "dense", attn_type_list=[0] * 4), kv_cache_memory_bytes=1)
    assert len(llm.generate("x" * 300, greedy(2))[0].outputs[0].token_ids) == 2


def test_gpu_memory_is_the_asked_share_of_the_fullest_device():
    reports = [{"bytes_limit": 750, "bytes_in_use": used} for used in (0, 50)]
    model = SimpleNamespace(mesh=SimpleNamespace(local_devices=[SimpleNamespace(memory_stats=r.copy) for r in reports]))
    assert usable_memory(model, 0.6, 0.75) == pytest.approx(550, abs=1)
    assert usable_memory(model, 0.9, 0.75) == 700


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be one of auto, bfloat16, float16, float32"),
        ({"kv_cache_dtype": "fp4"}, "kv_cache_dtype must be one of"),
        ({"kernels": "triton"}, "kernels must be one of"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_num_batched_tokens": -1}, "max_num_batched_tokens"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"max_model_len": 10**8}, "context ends at 10240000"),
        ({"max_model_len": 1000, "kv_cache_memory_bytes": 512 * TOKEN_BYTES}, "holds 256 tokens"),
    ],
)
def test_bad_options_are_refused_before_any_weight_is_read(checkpoint, monkeypatch, options, message):
    monkeypatch.delattr("convert.checkpoint.Checkpoint.read")
    with pytest.raises(InputError, match=message):
        LLM(checkpoint("m2"), tensor_parallel_size=1, **options)


def test_a_second_process_loads_its_programs_and_the_pool_is_sized_before_jax_starts(checkpoint, tmp_path):
    script = f"""
import os, jax, minimax_jax
jax.monitoring.register_event_listener(lambda event, **_: print(event))
llm = minimax_jax.LLM({str(checkpoint("m2"))!r}, max_model_len=128, tensor_parallel_size=1, gpu_memory_utilization=0.85)
llm.generate("a")
print(os.environ[{runtime.POOL_VARIABLES[-1]!r}])
"""
    variables = dict.fromkeys(["JAX_COMPILATION_CACHE_DIR", *runtime.POOL_VARIABLES]) | {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    cold, warm = (run_python("-c", script, **variables) for _ in range(2))
    assert "cache_misses" in cold.stdout, cold.stderr
    assert "cache_hits" in warm.stdout
    assert "cache_misses" not in warm.stdout
    assert warm.stdout.split()[-1] == "0.85"
    assert list((tmp_path / "minimax-jax" / "compiled").glob("jit_forward_step-*"))
