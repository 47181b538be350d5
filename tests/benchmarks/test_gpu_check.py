"""What the check runs, in what order, and what it says, as far as that goes with no GPU."""

import functools
import hashlib
import json
import math
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gpu_check import clock, configs, measuring, profiling, report, steps
from benchmarks.gpu_check.case import Case
from benchmarks.gpu_check.cases import cases
from benchmarks.gpu_check.tasks import failed_check, in_order_of_worth
from benchmarks.gpu_check.workers import Limits, Task, run_tasks
from minimax_jax.model.sharding import make_mesh
from minimax_jax.model.weights import named_weights
from tests import h100
from tests.interpreter import needs_pallas
from tests.planning import released
from tests.support import run_python

H100 = {"device": "NVIDIA H100", "multiprocessors": 132, "jax": "0.11.2", "interpreted": False}
LIMITS = {report.LIMITS: {"bytes_per_second": 3e12, "flops": 1.6e15, "fp8_flops": 3e15}}
WORK = {"bytes": 3e9, "flops": 8e11, "fp8": False, "target_ms": 1, "target_bandwidth": 0.4}
TIMED = {"pallas": {"ms": 2.0, "clock": "kernels"}, "work": WORK, "rivals": {"XLA": {"ms": 5.0}}, "error": 0}


@pytest.fixture(scope="module")
def tasks():
    return in_order_of_worth(interpret=False)


def test_the_work_is_in_order_of_worth_and_covers_the_shards(tasks):
    names = [task.name for task in tasks]
    assert len(set(names)) == len(names)
    assert list(dict.fromkeys(name.split()[0] for name in names)) == ["check", "model", "step", "limits", "op"]
    assert {f"{stage} {case.name}" for stage in ("check", "op") for case in cases("matmul", "shards")} < set(names)
    assert {name.partition(": ")[2] for name in names if name.startswith("step M2")} == {
        *("batch 4", "batch 32", "batch 64", "verifying 4 x 4", "prefill of 2,048")
    }
    checked = {kernels for task in tasks if not task.timed for kernels in task.kernels}
    assert {kernels for task in tasks if task.timed for kernels in task.kernels} <= checked


def test_kernels_that_failed_a_check_are_timed_nowhere_and_the_others_are(tasks):
    results = {next(task.name for task in tasks if "NVFP4" in task.name): {"failed": "differs"}}
    skipped = {task.name for task in tasks if failed_check(task, tasks, results)}
    assert skipped == {task.name for task in tasks if task.timed and "NVFP4" in task.name}
    assert "step M3.1, NVFP4: batch 4" in skipped


@pytest.mark.parametrize(("factor", "verdict"), [(1.001, "ok"), (1.01, "FAILED"), (math.nan, "FAILED")])
def test_a_wrong_result_is_not_timed(monkeypatch, factor, verdict):
    def double(x, pool, kernels):
        return 2 * x, pool * (factor if kernels == "pallas" else 1)

    case = Case(
        name="double", arguments=lambda: (jnp.ones(4), jnp.ones(4)), function=double, in_place=1, bytes=1, flops=0
    )
    monkeypatch.setattr(measuring, "cases", lambda *_: [case])
    result = measuring.check_and_time(lambda: None, "op", "tiny", "double")
    assert report.verdict("double", result).startswith(verdict)
    assert ("pallas" in result) == (verdict == "ok")


def test_a_call_that_the_profiler_misses_is_timed_by_the_wall_clock(monkeypatch):
    for name, value in {"on_gpu": True, "_has_profiler": True, "_kernel_ms": 0.0}.items():
        monkeypatch.setattr(clock, name, mock.Mock(return_value=value))
    times = clock.measure(lambda: jnp.ones(4), jax.block_until_ready)
    assert times["ms"] == times["wall_ms"] > 0
    assert "by the wall clock" in report.summary(H100, LIMITS | {"op a": TIMED | {"pallas": times}})


def test_times_are_set_against_the_limits_and_the_targets():
    line = report.summary(H100, LIMITS | {"op a": TIMED}).splitlines()[-1]
    assert line == "op a: 2.000 ms, 50% of bandwidth, target 1 ms MISSED, target 40% met, XLA 2.50x"


@pytest.mark.parametrize("fails", [False, True])
def test_the_summary_fits_in_the_output_that_comes_back(tasks, fails):
    profile = {f"a kernel with a long name, number {n}": {"ms": 0.1, "launches": 1} for n in range(50)}
    step = {"ms_a_layer": 5.0, "one_layer_step_ms": 1.0, "profile": profile}
    kinds = {"check": {"error": 0}, "model": {"note": "K3"}, "step": step, "op": TIMED}
    results = {task.name: {"failed": "why " * 500} if fails else kinds.get(task.name.split()[0]) for task in tasks}
    summary = report.summary(H100, results | LIMITS)
    assert len(summary) < 11_000
    assert ("FAILED  check lightning" if fails else "step M3.1, NVFP4: prefill of 2,048: 5.000 ms a layer") in summary
    assert all(task.name in report.in_full(H100, results | LIMITS) for task in tasks)


def test_a_gpus_profile_counts_each_kernel_once(monkeypatch):
    def named(name, **rest):
        return types.SimpleNamespace(name=name, **rest)

    events = [
        named(name, duration_ns=500_000)
        for name in ("loop_fusion_1", "loop_fusion_12", "gated_matmul_mosaic_gpu_kernel")
    ]
    lines = [named(name, events=events) for name in ("Stream #13(Compute)", "XLA Ops")]
    monkeypatch.setattr(clock, "on_gpu", lambda: True)
    profile = profiling.summarise(
        named("", planes=[named(name, lines=lines) for name in ("/device:GPU:0", "/host:CPU")])
    )
    assert profile == ({"loop_fusion": 1.0, "gated_matmul": 0.5}, {"loop_fusion": 2, "gated_matmul": 1})


@pytest.mark.parametrize(
    ("name", "config", "layer"),
    [
        ("M1, bfloat16", released.M1, 0),
        ("M1, bfloat16", released.M1, 7),
        ("M2, FP8 blocks", released.M2, 0),
        ("M3, MXFP8", released.m3(), 3),
        ("M3.1, NVFP4", released.m3("m3-nvfp4"), 3),
    ],
    ids=["lightning", "M1's softmax", "M2", "M3", "M3.1"],
)
def test_a_timed_layer_has_the_weights_of_one_gpu_among_eight(monkeypatch, name, config, layer):
    monkeypatch.setattr(clock, "on_gpu", lambda: True)
    whole = released.deploy(config, 8).model
    share = steps.describe(configs.one_share(configs.FAMILIES[name], (whole.config.mixers[layer],)), "xla")

    def shapes(block):
        weights = {name: variable.get_value() for name, variable in named_weights(block).items()}
        return {name: (each.sharding.shard_shape(each.shape), each.dtype) for name, each in weights.items()}

    assert shapes(share.layers[0]) == shapes(whole.layers[layer])
    assert share.config.experts_per_token == whole.config.experts_per_token
    assert share.config.sparse == whole.config.sparse


def compile_step(name, place):
    on_h100 = functools.partial(make_mesh, devices=h100.devices())
    with mock.patch.object(clock, "on_gpu", return_value=True), mock.patch.object(steps, "make_mesh", on_h100):
        family = configs.FAMILIES[name]
        model = steps.describe(configs.one_share(family, family.layers + family.layers[-1:]), "pallas")
        with jax.sharding.use_abstract_mesh(model.mesh.abstract_mesh):
            return steps.compile_step(model, steps.sizes(interpret=False)[place])[1].as_text().count("mosaic_gpu")


@pytest.mark.h100
@pytest.mark.exhaustive
@pytest.mark.parametrize("place", range(5))
@pytest.mark.parametrize("name", configs.FAMILIES)
def test_each_timed_step_compiles_for_an_h100(name, place):
    assert h100.isolated(compile_step, name, place) > 0


def lowered(ready, op, place):
    """A digest of what the compilation cache's key holds of a case's program."""
    from jax._src import cache_key

    gpu, case = (
        jax.NamedSharding(jax.sharding.Mesh(np.array(h100.devices()), ("gpu",)), jax.P()),
        cases(op, "tiny")[place],
    )
    shapes = jax.tree.map(lambda x: x.update(sharding=gpu), jax.eval_shape(case.arguments))
    with jax.sharding.use_abstract_mesh(gpu.mesh.abstract_mesh):
        module = jax.jit(functools.partial(case.function, kernels="pallas")).lower(*shapes).compiler_ir()
    return {"key": hashlib.sha256(cache_key._canonicalize_ir(module, False)).hexdigest()}


@pytest.mark.h100
def test_a_case_has_one_key_in_the_compilation_cache_whatever_ran_before():
    """On jax 0.11.2 a process that ran them in turn would give the first two keys."""
    h100.need_compiler()
    tasks = [Task("", lowered, ("lightning", place)) for place in (2, 3, 2)]
    first, other, again = (result["key"] for _, result in run_tasks(tasks, Limits(1, math.inf, math.inf, math.inf)))
    assert first == again != other


def command(*flags):
    return run_python("-m", "benchmarks.gpu_check", *flags)


@pytest.mark.slow
def test_the_cpu_is_not_taken_for_a_gpu(tmp_path):
    run = command("--output", tmp_path / "out")
    assert (run.returncode, run.stdout) == (1, "")
    assert "JAX found no GPU" in run.stderr
    assert not (tmp_path / "out").exists()


@needs_pallas
@pytest.mark.interpreted
def test_the_command_marks_what_it_interprets_and_resumes(tmp_path):
    first = command("--interpret", "--only", "check lightning decode: batch 1", "--output", tmp_path / "1")
    assert first.returncode == 0, first.stdout + first.stderr
    assert "INTERPRETED" in first.stdout.split("\n\n")[-1]
    saved = json.loads((earlier := tmp_path / "1/results.json").read_text())
    ((name, result),) = saved["results"].items()
    assert result["error"] < 0.005

    other = name.replace("check", "op")
    saved["results"] = {name: {"error": 0.00123}, other: {"skipped": "out of time"}}
    earlier.write_text(json.dumps(saved))
    second = command(
        "--interpret", "--only", "lightning decode: batch 1", "--output", tmp_path / "2", "--resume", earlier
    )
    assert second.returncode == 0, second.stdout + second.stderr
    results = json.loads((tmp_path / "2/results.json").read_text())["results"]
    assert results[name] == {"error": 0.00123}
    assert results[other]["rivals"]["XLA"]["ms"] > 0
    assert other in (tmp_path / "2/report.txt").read_text()
