"""Tasks in other processes, since a kernel that faults spoils its process's GPU context and one that hangs keeps it."""

import multiprocessing
import os
import queue
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

Result = dict[str, Any]
"""Has the key "failed" or "skipped", with the reason, unless the task succeeded."""


@dataclass(frozen=True)
class Task:
    name: str
    function: Callable[..., Result]
    arguments: tuple[Any, ...] = ()


def run_tasks(
    tasks: Sequence[Task], *, workers: int, patience: float, deadline: float, environment: Mapping[str, str]
) -> Iterator[tuple[Task, Result]]:
    """Each task with its result, as it ends. One has `patience` seconds. The deadline is by `time.monotonic`."""
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    everyone = [_Worker(environment) for _ in range(workers)]
    for worker in everyone:
        idle.put(worker)

    def run(task: Task) -> tuple[Task, Result]:
        worker = idle.get()
        try:
            return task, worker.run(task, patience, deadline)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(workers)
    try:
        for future in as_completed([threads.submit(run, task) for task in tasks]):
            yield future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in everyone:
            worker.stop()


class _Worker:
    """Its process lasts from task to task, until one goes wrong."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = dict(environment)
        self.process: Any = None

    def run(self, task: Task, patience: float, deadline: float) -> Result:
        if (left := deadline - time.monotonic()) <= 0:
            return {"skipped": "out of time"}
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, self.environment), daemon=True)
            self.process.start()
            theirs.close()
        try:
            self.pipe.send(task)
            if self.pipe.poll(min(patience, left)):
                result = self.pipe.recv()
            else:
                result = {"failed": f"no end after {patience:.0f} s"} if patience < left else {"skipped": "out of time"}
        except (EOFError, OSError):
            result = {"failed": "its process crashed"}
        if "failed" in result or "skipped" in result:
            self.stop()
        return result

    def stop(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            process.join()


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    while True:
        task = pipe.recv()
        try:
            result = task.function(*task.arguments)
        except Exception as error:
            result = {"failed": describe(error), "traceback": traceback.format_exc()}
        pipe.send(result)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]
