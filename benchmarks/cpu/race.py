"""One shape, run in turn by this project and by each peer under its best settings."""

import contextlib
import importlib.util
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cpu.runner import Prompts, Worker
from benchmarks.cpu.shapes import Shape

OURS = "minimax-jax"
COLUMNS = ("Prefill", "Decode", "Decode, batch 16")
BATCH, SHORT_PROMPT = 16, 32
STEPS, BATCH_STEPS = 48, 16
TRIAL_RUNS, TRIAL_SECONDS, TRIAL_STEPS = 3, 30, 6
TRIAL_PROMPT = 2048
"""Settings are chosen on a prompt of at most this length, since the worst would take many minutes at full size."""


class Contender(NamedTuple):
    module: str
    needs: tuple[str, ...]
    settings: list[dict[str, Any]]


PEERS = {
    "transformers": Contender(
        "with_transformers",
        ("torch",),
        [{"dtype": dtype, "experts": kind} for dtype in ("float32", "bfloat16") for kind in ("grouped_mm", "eager")],
    ),
    "llama.cpp": Contender("with_llama_cpp", ("llama_cpp", "gguf"), [{"flash_attention": on} for on in (True, False)]),
}


@dataclass
class Entry:
    """One implementation's results on one shape, with a value for each of `COLUMNS`."""

    settings: list[dict[str, Any]]
    rates: list[list[float]] = field(default_factory=lambda: [[] for _ in COLUMNS])
    peak_bytes: int = 0
    logit_gap: float = 0.0
    """How far its logits are from ours, which shows that it ran the same model."""

    @property
    def medians(self) -> list[float]:
        return [statistics.median(rates) for rates in self.rates]


class Result(NamedTuple):
    entries: dict[str, Entry]
    missing: dict[str, str]
    """Why each absent peer is absent."""
    first_token_seconds: list[float]
    """From the start of a process, with an empty compilation cache and then with that process's."""
    held_bytes: tuple[int, int]
    idle_steps: float
    profiles: list[dict[str, float]]
    """Each op's seconds in a decode step, alone and in the batch."""


def prompts_for(shape: Shape, batch: int, length: int) -> Prompts:
    return np.random.default_rng(0).integers(shape.config.vocab_size, size=(batch, length))


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def race(shape: Shape, folder: Path, rounds: int) -> Result:
    long, short = prompts_for(shape, 1, shape.prompt), prompts_for(shape, BATCH, SHORT_PROMPT)
    with contextlib.ExitStack() as stack:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        first_token = [seconds_to_first_token(folder, cache, short[:1]) for _ in range(2)]
        ours = stack.enter_context(Worker("ours", folder, cache))
        ours("run", long[:, :2048], 2), ours("run", short, 2)
        entries, missing, workers = {OURS: Entry([{}] * len(COLUMNS))}, {}, {OURS: [ours] * len(COLUMNS)}
        for name, peer in PEERS.items():
            if shape.quantize and "gguf" not in peer.needs:
                continue
            if absent := [module for module in peer.needs if importlib.util.find_spec(module) is None]:
                missing[name] = f"{absent[0]} is not installed"
                continue
            try:
                best = _choose(peer, shape, folder, long[:, :TRIAL_PROMPT], short, stack)
            except RuntimeError as error:
                missing[name] = str(error)
                continue
            entries[name], workers[name] = Entry([each for each, _ in best]), [worker for _, worker in best]

        for index in range(rounds):
            for name, entry in entries.items():
                for rates, rate in zip(entry.rates, _round(workers[name], long, short), strict=True):
                    rates.append(rate)
                progress(f"{shape.name}, round {index + 1}, {name}: {[round(rates[-1]) for rates in entry.rates]}")

        for name, entry in entries.items():
            entry.peak_bytes = workers[name][0].peak_bytes()
        logits = {name: np.stack([workers[name][0]("last_logits", row) for row in short[:5]]) for name in entries}
        for name, entry in entries.items():
            gaps = np.linalg.norm(logits[name] - logits[OURS], axis=1) / np.linalg.norm(logits[OURS], axis=1)
            entry.logit_gap = float(np.median(gaps))
        own = ours("held_bytes"), ours("idle_steps", short, BATCH_STEPS)
        profiles = [ours("profile", long, STEPS), ours("profile", short, BATCH_STEPS)]
        return Result(entries, missing, first_token, *own, profiles)


def seconds_to_first_token(folder: Path, cache: Path, prompts: Prompts) -> float:
    began = time.time()
    with Worker("ours", folder, cache) as worker:
        return worker("first_token_at", prompts) - began


def _round(workers: list[Worker], long: Prompts, short: Prompts) -> tuple[float, float, float]:
    """Each column from the worker that is best at it."""
    prefiller, decoder, batcher = workers
    prefill, decode = prefiller("run", long, STEPS if decoder is prefiller else 1, True)
    if decoder is not prefiller:
        decode = decoder("run", long, STEPS, False).decode
    return prefill, decode, batcher("run", short, BATCH_STEPS, False).decode


def _choose(
    peer: Contender, shape: Shape, folder: Path, long: Prompts, short: Prompts, stack: contextlib.ExitStack
) -> list[tuple[dict[str, Any], Worker]]:
    """For each column, the fastest setting in a short trial, and a worker that has it loaded."""
    if "gguf" in peer.needs:
        from benchmarks.cpu.gguf_file import write_gguf

        write_gguf(shape, folder)
    best: list[Any] = [(0.0, None, None)] * len(COLUMNS)
    for settings in (each for each in peer.settings if _applies(each, shape)):
        worker = stack.enter_context(Worker(peer.module, shape, folder, **settings))
        rates = _trial(worker, long, short)
        progress(f"{shape.name}, trial of {settings}: {[round(rate) for rate in rates]}")
        rivals = {worker, *(old[2] for old in best)}
        best = [(rate, settings, worker) if rate > old[0] else old for rate, old in zip(rates, best, strict=True)]
        for loser in rivals - {None, *(each[2] for each in best)}:
            loser.close()
    return [each[1:] for each in best]


def _applies(settings: dict[str, Any], shape: Shape) -> bool:
    if "flash_attention" in settings:
        # Without it, llama.cpp runs M3's sparse layers as dense ones, which is another model.
        return settings["flash_attention"] or not shape.config.sparse
    return shape.config.num_experts > 1 or settings["experts"] == "eager"


def _trial(worker: Worker, long: Prompts, short: Prompts) -> list[float]:
    """Each column's best of a few runs, since noise can halve any one of them. A slow setting gets fewer."""
    worker("run", short[:1, :8], 2, True)
    deadline, runs = time.monotonic() + TRIAL_SECONDS, []
    while len(runs) < TRIAL_RUNS and time.monotonic() < deadline:
        runs.append([*worker("run", long, 2 * TRIAL_STEPS, True), worker("run", short, TRIAL_STEPS, True).decode])
    return [max(column) for column in zip(*runs, strict=True)]
