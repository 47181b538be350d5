"""The command that checks and times the kernels, and the sweep, as far as they go with no GPU."""

import dataclasses
import json
import math
import os
import time
from pathlib import Path

import jax.numpy as jnp
import pytest

from benchmarks.gpu_check import measuring, report, sweep
from benchmarks.gpu_check.case import Case
from benchmarks.gpu_check.cases import OPS, cases
from benchmarks.gpu_check.workers import Task, run_tasks
from pallas_kernels.tuning import tunable
from tests.interpreter import needs_pallas
from tests.support import run_python


def behave(how):
    if how == "crash":
        os._exit(1)
    if how == "hang":
        time.sleep(1000)
    if how == "raise":
        raise ValueError("no good")
    return {"error": 0}


def outcomes(hows, **limits):
    tasks = [Task(how, behave, (how,)) for how in hows]
    return [
        result.get("failed") or result.get("skipped")
        for _, result in run_tasks(tasks, workers=1, environment={}, **limits)
    ]


def test_a_failure_does_not_stop_the_rest():
    found = outcomes(["crash", "raise", "fine"], patience=300, deadline=math.inf)
    assert found == ["its process crashed", "ValueError: no good", None]


def test_a_hang_is_ended_and_so_is_the_run():
    assert outcomes(["hang"], patience=1, deadline=math.inf) == ["no end after 1 s"]
    assert outcomes(["hang", "fine"], patience=300, deadline=time.monotonic() + 1) == ["out of time"] * 2


@pytest.mark.parametrize(("factor", "verdict"), [(1.001, "ok"), (1.01, "FAILED"), (math.nan, "FAILED")])
def test_a_wrong_kernel_is_reported_with_its_times(monkeypatch, factor, verdict):
    def double(x, pool, kernels):
        return 2 * x, pool * (factor if kernels == "pallas" else 1)

    case = Case(
        name="double", arguments=lambda: (jnp.ones(4), jnp.ones(4)), function=double, in_place=1, bytes=1, flops=0
    )
    monkeypatch.setattr(measuring, "cases", lambda *_: [case])
    result = measuring.check_and_time("op", "tiny", "double")
    assert next(report.lines("double", result)).startswith(verdict)
    assert result["rivals"]["XLA"]["ms"] > 0


def test_times_are_set_against_the_limits_and_the_targets():
    case = Case(
        name="", arguments=tuple, function=id, bytes=3 * 10**9, flops=8 * 10**11, target_ms=1, target_bandwidth=0.4
    )
    times = {"pallas": {"ms": 2.0}, "rivals": {"XLA": {"ms": 5.0}, "absent": {"missing": "not installed"}}}
    rated = report.rate(case, times, {"bytes_per_second": 3e12, "flops": 1.6e15})
    assert rated["shares"] == {"bandwidth": 0.5, "FLOP limit": 0.25}
    assert rated["ratios"] == {"XLA": 2.5}
    assert rated["targets"] == {"1 ms": False, "40% of bandwidth": True}


def test_a_sweep_keeps_clear_gains_that_are_correct():
    @dataclasses.dataclass
    class Tiles:
        rows: int = tunable(2, among=(1, 2, 4), timed_by="a")
        stages: int = tunable(2, among=(2, 3), timed_by="b")

    costs = {(1, 2): math.inf, (2, 2): 1.0, (4, 2): 0.9, (4, 3): 0.895}
    assert sweep.tune(Tiles(), lambda sizes, _: costs[sizes["rows"], sizes["stages"]]) == {"rows": 4, "stages": 2}


@pytest.mark.parametrize("op", OPS)
def test_a_sweep_can_time_and_rewrite_every_size(op):
    table, names = sweep.table(op), [case.name for case in cases(op, "released")]
    fields = [field for field in dataclasses.fields(table.TILES) if field.metadata]
    for field in fields:
        assert any(name.startswith(field.metadata["timed_by"]) for name in names), field.name
    others = {field.name: min(set(field.metadata["among"]) - {field.default}) for field in fields}
    rewritten = {"__name__": table.__name__}
    exec(sweep.rewrite(Path(table.__file__).read_text(), others), rewritten)
    assert others
    assert vars(rewritten["TILES"]) == vars(table.TILES) | others


@needs_pallas
@pytest.mark.interpreted
def test_the_command_marks_what_it_interprets(tmp_path):
    run = run_python("-m", "benchmarks.gpu_check", "--only", "lightning decode", "--output", tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "INTERPRETED" in run.stdout
    assert run.stdout.startswith((tmp_path / "report.txt").read_text())
    saved = json.loads((tmp_path / "results.json").read_text())
    assert saved["machine"]["interpreted"]
    assert saved["timings"]
    assert all(result["error"] < 0.005 and result["ratios"]["XLA"] > 0 for result in saved["timings"].values())
