"""Many clients at once. They speak HTTP by hand, to leave the processors to the server."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from benchmarks.serving.process import Server
from minimax_jax import LLM, SamplingParams

LEAVES_AFTER = 4
"""The events that a client reads before it disconnects."""


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int
    streamed: bool
    leaves: bool


class Run(NamedTuple):
    seconds: float
    statuses: list[int]
    texts: list[str]
    resident_bytes: list[float]
    """The server's, after each quarter of the requests."""
    metrics: dict[str, float]


def make_requests(count: int, shared: int, seed: int) -> list[Request]:
    """As in a few-shot test, all begin with the same `shared` tokens. Half are streamed, and a tenth leave."""
    random = np.random.default_rng(seed)
    examples = random.integers(256, size=shared).tolist()

    def prompt() -> list[int]:
        return examples + random.integers(256, size=random.integers(40, 120)).tolist()

    return [Request(prompt(), int(random.integers(16, 64)), i % 2 == 0, i % 10 == 0) for i in range(count)]


def drive(server: Server, requests: list[Request], concurrency: int) -> Run:
    address, resident, answered = urlsplit(server.url), [], []
    quarters = {len(requests) * quarter // 4 for quarter in range(1, 5)}

    async def client(request: Request, turn: asyncio.Semaphore) -> tuple[int, str]:
        async with turn:
            answered.append(answer := await _ask(address.hostname, address.port, request))
        if len(answered) in quarters:
            resident.append((await asyncio.to_thread(server.metrics))["process_resident_memory_bytes"])
        return answer

    async def everyone() -> list[tuple[int, str]]:
        turn = asyncio.Semaphore(concurrency)
        return await asyncio.gather(*(client(request, turn) for request in requests))

    began = time.perf_counter()
    statuses, texts = map(list, zip(*asyncio.run(everyone()), strict=True))
    return Run(time.perf_counter() - began, statuses, texts, resident, server.wait_until_idle())


def missed_prefixes(server: Server, conversations: int, turns: int) -> list[str]:
    """Each turn adds a page to its conversation, so all of the last one's full pages should come from the cache."""

    def converse(seed: int) -> list[str]:
        random, prompt, found = np.random.default_rng([seed, 1]), list[int](), []
        for turn in range(turns):
            known, prompt = len(prompt) // 128 * 128, prompt + random.integers(256, size=140).tolist()
            usage = server.post("/v1/completions", prompt=prompt, max_tokens=int(random.integers(1, 32)))["usage"]
            if (cached := usage["prompt_tokens_details"]["cached_tokens"]) != known:
                found.append(f"Turn {turn} of conversation {seed} had {cached} cached tokens, and not {known}")
        return found

    with ThreadPoolExecutor(conversations) as clients:
        return [fault for each in clients.map(converse, range(conversations)) for fault in each]


def offline(llm: LLM, requests: list[Request]) -> list[str]:
    """The same work through `LLM.generate`, from an empty cache. A client that leaves asks only for what it reads."""
    llm.reset_prefix_cache()
    lengths = [LEAVES_AFTER if request.leaves else request.max_tokens for request in requests]
    params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for length in lengths]
    results = llm.generate([{"prompt_token_ids": request.prompt} for request in requests], params)
    return [result.outputs[0].text for result in results]


def faults(run: Run, requests: list[Request], llm: LLM) -> list[str]:
    """Errors, compilations, and answers that differ from their solo runs."""
    found = [f"Request {index} got status {status}" for index, status in enumerate(run.statuses) if status != 200]
    found += [f"{count:.0f} compilations" for count in [run.metrics["compilations_total"]] if count]
    for index, (request, text) in enumerate(zip(requests, run.texts, strict=True)):
        if not request.leaves and [text] != offline(llm, [request]):
            found.append(f"Request {index} differs from its solo run")
    return found


async def _ask(host: str | None, port: int | None, request: Request) -> tuple[int, str]:
    fields = {"prompt": request.prompt, "max_tokens": request.max_tokens, "stream": request.streamed}
    body = json.dumps(fields | {"temperature": 0, "ignore_eos": True})
    reader, writer = await asyncio.open_connection(host, port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\n\r\n{body}".encode())
    status, events = int((await reader.readline()).split()[1]), []
    # Each event is a chunk of its own, so it is never cut across lines.
    async for line in reader:
        if line.startswith((b"{", b"data: {")):
            events.append(json.loads(line.removeprefix(b"data: ")))
        if request.leaves and len(events) == LEAVES_AFTER:
            break
    writer.close()
    if any("error" in event for event in events):
        return 500 if status == 200 else status, ""
    return status, "".join(event["choices"][0]["text"] for event in events)
