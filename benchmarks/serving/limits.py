"""What oversized requests cost a server, and how a chat's cost grows with its messages."""

import json
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.cpu.report import table
from benchmarks.serving.process import Server

CONTEXT = 196_608


def _chat(count: int, text: str = "What does the next file say, and what should change in it?") -> dict[str, Any]:
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[index % 2], "content": f"{index} {text}"} for index in range(count)]}


def _oversized() -> Iterator[tuple[str, str, Any]]:
    yield "100,000 messages", "chat/completions", _chat(100_000)
    yield "19,000 messages, past the context", "chat/completions", _chat(19_000)
    yield "8 MB of floats as a prompt", "completions", {"prompt": [1.0] * 1_600_000}
    yield "5 MB of floats as a prompt", "completions", {"prompt": [1.0] * 1_000_000}
    yield "30 MB of empty lists", "completions", {"prompt": [[]] * 7_500_000}
    yield "30 MB of text", "completions", {"prompt": "word " * 6_000_000}
    yield "30 MB of control tokens in a chat", "chat/completions", _chat(1, "<|end|>" * 4_000_000)
    yield "6 MB of control tokens in a chat", "chat/completions", _chat(1, "<|end|>" * 850_000)
    yield "n=1028", "completions", {"prompt": "a" * 190_000, "n": 1028}
    yield "n=128 of a full context", "completions", {"prompt": "a" * 190_000, "n": 128}
    yield "40 MB", "completions", {"prompt": "a" * 40_000_000}


def _memory(server: Server, field: str) -> int:
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _post(server: Server, route: str, content: bytes) -> tuple[int, float]:
    with httpx2.Client(trust_env=False, timeout=600) as client:
        began = time.perf_counter()
        return client.post(f"{server.url}/v1/{route}", content=content).status_code, time.perf_counter() - began


def refusals(server: Server) -> str:
    rows, idle = [], _memory(server, "VmRSS")
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # This resets its peak.
    with ThreadPoolExecutor(1) as pool:
        for name, route, body in _oversized():
            refused, slowest = pool.submit(_post, server, route, json.dumps(body).encode()), 0.0
            while not (slowest and refused.done()):
                began = time.perf_counter()
                server.get("/health").raise_for_status()
                slowest = max(slowest, time.perf_counter() - began)
                time.sleep(0.02)
            (status, seconds), grown = refused.result(), (_memory(server, "VmHWM") - idle) / 2**20
            rows.append([name, str(status), f"{seconds:.2f}", f"{slowest:.2f}", f"{grown:.0f}"])
    return table(["Request", "Status", "Seconds", "Slowest /health, s", "Peak so far over idle, MiB"], rows)


def growth(server: Server, rounds: int) -> str:
    """A schema that cannot be enforced has each chat refused once its prompt is ready, so the model does not count."""
    rows, refused = [], {"type": "json_schema", "json_schema": {"schema": {"type": "none"}}}
    for count in (25, 250, 2500):
        content = json.dumps(_chat(count) | {"response_format": refused}).encode()
        seconds = statistics.median(_post(server, "chat/completions", content)[1] for _ in range(rounds + 3))
        rows.append([f"{count:,}", f"{1000 * seconds:.0f}"])
    return table(["Messages", "Milliseconds to a prompt's tokens"], rows)
