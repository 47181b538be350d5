"""What is timed, and the process in which each implementation runs."""

import importlib
import multiprocessing
import re
import time
from abc import ABC, abstractmethod
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float32, Int

Prompts = Int[np.ndarray, "batch length"]


class Rates(NamedTuple):
    """Tokens a second. The prefill ends with the first new token, and the decode is every token after it."""

    prefill: float | None
    decode: float


class Peer(ABC):
    """Another implementation, under one of its settings. It picks greedily, which is the least that it could do."""

    def __init__(self) -> None:
        self._states: dict[tuple[int, ...], Any] = {}

    @abstractmethod
    def start(self, prompts: Prompts) -> Any:
        """Prefill, and return what `step` needs."""

    @abstractmethod
    def step(self, state: Any) -> None:
        """Decode one token of each sequence."""

    @abstractmethod
    def last_logits(self, prompt: Int[np.ndarray, " length"]) -> Float32[np.ndarray, " vocab"]: ...

    def run(self, prompts: Prompts, steps: int, time_prefill: bool) -> Rates:
        """The best setting for decoding may take minutes to prefill, so it can go on from its last run instead."""
        prefill = None
        if time_prefill or prompts.shape not in self._states:
            began = time.perf_counter()
            self._states[prompts.shape] = self.start(prompts)
            prefill = prompts.size / (time.perf_counter() - began)
        began = time.perf_counter()
        for _ in range(steps):
            self.step(self._states[prompts.shape])
        return Rates(prefill, steps * len(prompts) / (time.perf_counter() - began))


class Worker:
    """A new process that holds one `benchmarks.cpu.<module>.Runner`, so that memory and thread pools are its own."""

    def __init__(self, module: str, *arguments: Any, **options: Any) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pool.submit(_create, module, arguments, options).result()

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self._pool.submit(_call, method, arguments).result()

    def peak_bytes(self) -> int:
        return self._pool.submit(_peak_bytes).result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_runner: Any = None


def _create(module: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    global _runner
    _runner = importlib.import_module(f"benchmarks.cpu.{module}").Runner(*arguments, **options)


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_runner, method)(*arguments)


def _peak_bytes() -> int:
    # getrusage would count the parent's peak too.
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
