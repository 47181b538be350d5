"""Between the threads: requests go to the engine's as jobs, and their tokens come back to the event loop as updates."""

import asyncio
import functools
import logging
import queue
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from minimax_jax.engine.core import Engine
from minimax_jax.engine.sequence import Sequence
from minimax_jax.outputs import FinishReason
from minimax_jax.server.errors import ApiError, as_api_error
from minimax_jax.server.metrics import Metrics

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1


class Update(NamedTuple):
    """What one choice has gained since its last update."""

    choice: int
    text: str
    positions: range
    """Counted from the start of the reply. The engine only appends, so the other thread can read a sequence there."""
    finish_reason: FinishReason | None


class Job:
    """One request's sequences. If it is not streamed, each has a single update, when it finishes."""

    def __init__(self, size: int, streamed: bool) -> None:
        self.size, self.streamed = size, streamed
        self.sequences: list[Sequence] = []
        self.closed = False
        self.loop = asyncio.get_running_loop()
        self.inbox: asyncio.Queue[Update | ApiError] = asyncio.Queue()

    async def updates(self, patience: float | None = None) -> AsyncIterator[Update | None]:
        """With None for every `patience` seconds in which there was none."""
        unfinished = self.size
        while unfinished:
            try:
                async with asyncio.timeout(patience):
                    update = await self.inbox.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(update, ApiError):
                raise update
            unfinished -= update.finish_reason is not None
            yield update


class _Place(NamedTuple):
    """Whose a sequence is, and how much of it they have been sent."""

    job: Job
    choice: int
    characters: int = 0
    tokens: int = 0
    counted: int = 0
    """The tokens that the metrics know of."""


class Dispatcher:
    """`open`, `start` and `close` are for the event loop. Everything else is for the engine's thread."""

    def __init__(self, engine: Engine, metrics: Metrics, max_queued: int) -> None:
        self.failure: str | None = None
        self._engine, self._metrics = engine, metrics
        self._room = self._free = engine.capacity.max_num_seqs * len(engine.schedulers) + max_queued
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._places: dict[Sequence, _Place] = {}

    def open(self, size: int, streamed: bool) -> Job:
        """Take room in the queue, before any work is spent on the request. The job must be closed."""
        if size > self._room:
            raise ApiError(400, f"The request has {size} choices, and this server holds {self._room}.", param="n")
        if size > self._free:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")
        self._free -= size
        return Job(size, streamed)

    def start(self, job: Job, sequences: list[Sequence]) -> None:
        if not job.closed:
            job.sequences = sequences
            self._orders.put(functools.partial(self._add, job))

    def close(self, job: Job) -> None:
        job.closed = True
        self._free += job.size
        job.inbox.put_nowait(ApiError(499, "The client has gone."))
        self._orders.put(functools.partial(self._remove, job))

    def run(self, serving: Callable[[], bool]) -> None:
        """Step the engine for as long as there is a server. After a failure, only tell each request about it."""
        while serving():
            try:
                self._take_orders()
                self._metrics.log_if_due()
                if self._places:
                    self._report(self._engine.step())
            except Exception as error:
                logger.exception("The engine has failed")
                self.failure = f"The engine has failed ({type(error).__name__}: {error}). Restart the server."
                jobs, self._places = {place.job for place in self._places.values()}, {}
                _deliver([(job, ApiError(500, self.failure)) for job in jobs])
        if not self.failure:
            self._engine.wait()

    def _take_orders(self) -> None:
        try:
            while True:
                self._orders.get(block=not self._places, timeout=_IDLE_SECONDS)()
        except queue.Empty:
            return

    def _add(self, job: Job) -> None:
        if self.failure:
            return _deliver([(job, ApiError(503, self.failure))])
        for choice, sequence in enumerate(job.sequences):
            self._places[sequence] = _Place(job, choice)
            self._engine.balancer.add(sequence)

    def _remove(self, job: Job) -> None:
        for sequence in job.sequences:
            if self._places.pop(sequence, None):
                self._engine.balancer.remove(sequence)
                self._metrics.count_end(sequence)

    def _report(self, gained: list[Sequence]) -> None:
        news: list[tuple[Job, Update | ApiError]] = []
        for sequence in gained:
            if (place := self._places.get(sequence)) is None:
                continue
            job, settled, tokens = place.job, sequence.reply.settled, len(sequence.tokens) - sequence.prompt_length
            self._metrics.count_tokens(sequence, place.counted, tokens)
            self._places[sequence] = place._replace(counted=tokens)
            if sequence.failure:
                news.append((job, as_api_error(sequence.failure)))
            elif job.streamed or sequence.finished:
                text, positions = sequence.reply.text[place.characters : settled], range(place.tokens, tokens)
                news.append((job, Update(place.choice, text, positions, sequence.finish_reason)))
                self._places[sequence] = _Place(job, place.choice, settled, tokens, tokens)
            if sequence.finished:
                del self._places[sequence]
                self._metrics.count_end(sequence)
        _deliver(news)


def _deliver(news: list[tuple[Job, Update | ApiError]]) -> None:
    """One call for a whole step, since each wakes the event loop."""

    def put() -> None:
        for job, item in news:
            job.inbox.put_nowait(item)

    if news:
        news[0][0].loop.call_soon_threadsafe(put)
