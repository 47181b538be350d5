"""The processes in which the check's tasks run. Their tasks meet through files, so no test depends on speed."""

import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu_check import workers
from benchmarks.gpu_check.workers import Limits, Task, run_tasks

PATIENT = Limits(workers=1, compile_seconds=math.inf, run_seconds=math.inf, deadline=math.inf)


def behave(ready, how):
    time.sleep({"compile for ever": 1000, "compile slowly": 2}.get(how, 0))
    ready()
    if how == "crash":
        os._exit(1)
    if how == "hang":
        time.sleep(1000)
    if how == "raise":
        raise ValueError("no good")
    return {"process": os.getpid()}


def outcomes(hows, timed=False, obstacle=lambda task: None, **limits):
    tasks = [Task(how, behave, (how,), timed) for how in hows]
    ended = {task.name: result for task, result in run_tasks(tasks, PATIENT._replace(**limits), obstacle=obstacle)}
    return [ended[how].get("failed") or ended[how].get("skipped") for how in hows]


def test_a_failure_does_not_stop_the_rest():
    assert outcomes(["crash", "raise", "fine"]) == ["its process crashed while running", "ValueError: no good", None]


def test_a_hang_is_ended_and_so_is_the_run():
    assert outcomes(["hang"], run_seconds=0.1) == ["still running after 0 s"]
    assert outcomes(["compile for ever"], compile_seconds=1) == ["still compiling after 1 s"]
    assert outcomes(["hang", "fine"], deadline=time.monotonic() + 1) == ["out of time"] * 2


def test_compiling_does_not_count_against_the_time_to_run():
    assert outcomes(["compile slowly"], run_seconds=1.9) == [None]


def test_what_has_compiled_is_timed_before_the_end_though_another_has_not(monkeypatch):
    monkeypatch.setattr(workers, "_USUAL_TURN_SECONDS", 600)
    found = outcomes(["compile for ever", "fine"], timed=True, workers=2, deadline=time.monotonic() + 500)
    assert found == ["out of time", None]


def meet(ready, log, name):
    """The first two cannot finish compiling until both have begun."""

    def note(event):
        with open(log, "a") as file:
            print(name, event, file=file)

    note("compiles")
    while Path(log).read_text().count("compiles") < 2:
        time.sleep(0.01)
    ready()
    note("runs")
    time.sleep(0.3)
    note("ends")
    return {"process": os.getpid()}


def test_tasks_compile_together_and_are_timed_alone_each_in_a_new_process(tmp_path):
    tasks = [Task(name, meet, (tmp_path / "log", name), timed=True) for name in "abc"]
    results = list(run_tasks(tasks, PATIENT._replace(workers=2, compile_seconds=300)))
    events = (tmp_path / "log").read_text().splitlines()
    assert sorted(events[:2]) == ["a compiles", "b compiles"]
    assert events[2:] == ["a runs", "a ends", "b runs", "b ends", "c compiles", "c runs", "c ends"]
    assert len({result["process"] for _, result in results}) == 3


@pytest.mark.parametrize("answers", [["wrong"], [None, "wrong"]], ids=["at its start", "at its turn"])
def test_a_task_with_an_obstacle_does_not_run(answers):
    assert outcomes(["crash"], timed=True, obstacle=lambda task: answers.pop(0)) == ["wrong"]


def leave_a_child(ready, pipe):
    with open(pipe, "w") as file:
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120); print('survived')"], stdout=file)
    return {"error": 0}


def test_a_tasks_own_children_end_with_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert [result for _, result in run_tasks([Task("", leave_a_child, (pipe,))], PATIENT)] == [{"error": 0}]
        os.set_blocking(reader.fileno(), True)
        assert reader.read() == ""
