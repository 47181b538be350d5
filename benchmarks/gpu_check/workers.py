"""Tasks that compile side by side and are timed alone, each in a new process.

A kernel that faults spoils its process's GPU context, and one that hangs keeps it. A new process also gives its memory
back, and starts jax 0.11.2's count of kernels afresh: that count is part of the compilation cache's key.
"""

import contextlib
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Result = dict[str, Any]
"""Has the key "failed" or "skipped", with the reason, unless the task succeeded."""
Ready = Callable[[], None]
"""A task calls this once it has compiled. If the task is timed, it returns when nothing else is running."""

_LATE = {"skipped": "out of time"}
_USUAL_TURN_SECONDS = 5


@dataclass(frozen=True)
class Task:
    name: str
    function: Callable[..., Result]
    """Takes a `Ready`, then the arguments."""
    arguments: tuple[Any, ...] = ()
    timed: bool = False
    kernels: tuple[str, ...] = ()
    """Those that it runs, each as its op and any variant."""


class Limits(NamedTuple):
    workers: int
    compile_seconds: float
    run_seconds: float
    deadline: float
    """By `time.monotonic`."""


def run_tasks(
    tasks: Sequence[Task],
    limits: Limits,
    setup: Callable[[], None] | None = None,
    obstacle: Callable[[Task], str | None] = lambda task: None,
) -> Iterator[tuple[Task, Result]]:
    """Each task with its result, as it ends. They start in order, and each calls `setup` first.

    Timed tasks wait, compiled, until all the workers are waiting, and then take turns. A task is skipped if `obstacle`
    gives a reason when it would start, or when its turn comes.
    """
    pending, live, taking_turns = deque(tasks), list[_Worker](), False
    try:
        while pending or live:
            waiting = [worker for worker in live if worker.state == "waiting"]
            # What has compiled is worth more than what has not, once there is only just time to run it.
            late = time.monotonic() + _USUAL_TURN_SECONDS * len(waiting) >= limits.deadline
            while pending and (late or (len(live) < limits.workers and not taking_turns)):
                task = pending.popleft()
                if reason := obstacle(task) or (late and _LATE["skipped"]):
                    yield task, {"skipped": reason}
                else:
                    live.append(_Worker(task, limits, setup))
            for worker in live:
                if late and worker.task.timed and worker.state == "compiling":
                    worker.result = _LATE
            if waiting and len(waiting) == len(live):
                taking_turns = True
                waiting[0].proceed(obstacle(waiting[0].task))

            if live and not any(worker.result for worker in live):
                multiprocessing.connection.wait([worker.pipe for worker in live], timeout=0.2)
            for worker in list(live):
                if result := worker.poll():
                    worker.stop()
                    live.remove(worker)
                    yield worker.task, result
            taking_turns &= bool(live)
    finally:
        for worker in live:
            worker.stop()


class _Worker:
    def __init__(self, task: Task, limits: Limits, setup: Callable[[], None] | None) -> None:
        self.task, self._limits = task, limits
        self.state: Literal["compiling", "waiting", "running"] = "compiling"
        self.result: Result | None = None
        self._since = time.monotonic()
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, task, setup, limits.deadline - self._since))
        self._process.start()
        theirs.close()

    def proceed(self, obstacle: str | None = None) -> None:
        self.state, self._since = "running", time.monotonic()
        if obstacle:
            self.result = {"skipped": obstacle}
        else:
            with contextlib.suppress(OSError):  # `poll` reports a process that has died.
                self.pipe.send(None)

    def poll(self) -> Result | None:
        try:
            if not self.result and self.pipe.poll():
                self.result = self.pipe.recv()
                if self.result is None:
                    self.state = "waiting"
                    if not self.task.timed:
                        self.proceed()
        except (EOFError, OSError):
            self.result = {"failed": f"its process crashed while {self.state}"}
        limits, now = self._limits, time.monotonic()
        patience = {"compiling": limits.compile_seconds, "waiting": math.inf, "running": limits.run_seconds}[self.state]
        if not self.result and now > self._since + patience:
            return {"failed": f"still {self.state} after {patience:.0f} s"}
        return self.result or (_LATE if now > limits.deadline else None)

    def stop(self) -> None:
        """Its own children, which check kernels for "auto", are in its group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(timeout=10)


def _serve(
    pipe: multiprocessing.connection.Connection, task: Task, setup: Callable[[], None] | None, seconds_left: float
) -> None:
    os.setpgid(0, 0)
    if math.isfinite(seconds_left):
        signal.alarm(math.ceil(seconds_left) + 30)  # in case the process that would stop this one is killed

    def ready() -> None:
        pipe.send(None)
        pipe.recv()

    try:
        if setup:
            setup()
        result = task.function(ready, *task.arguments)
    except Exception as error:
        result = {"failed": describe(error), "traceback": traceback.format_exc()}
    pipe.send(result)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]
