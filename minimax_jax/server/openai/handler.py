"""What both generating routes do: from the updates of a request's sequences to a response, whole or streamed."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator

from minimax_jax.engine.requests import Request
from minimax_jax.server.backend import Backend
from minimax_jax.server.errors import ApiError
from minimax_jax.server.jobs import Update
from minimax_jax.server.openai.protocol import Body, Json

LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""
MOST_TOKENS = 2**24
"""Of one request's prompts. Each choice holds its own, and each of a token's logprobs counts as one more."""


def within_limit(requests: Iterable[Request]) -> list[Request]:
    """Takes them one at a time, so that no more are made once there are too many."""
    taken, tokens = [], 0
    for request in requests:
        first = request.sequences[0]
        tokens += len(request.sequences) * first.prompt_length * (1 + (first.params.prompt_logprobs or 0))
        if tokens > MOST_TOKENS:
            message = f"The request's choices have over {MOST_TOKENS} prompt tokens in all. Ask for fewer at once."
            raise ApiError(400, message, param="n")
        taken.append(request)
    return taken


class Handler(ABC):
    """Making one tokenizes the prompts and compiles the grammar, so that is done off the event loop."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, backend: Backend, body: Body, requests: list[Request], grammar: str | None) -> None:
        self.token_bytes = backend.grammars.token_bytes
        self.sequences = [sequence for request in requests for sequence in request.sequences]
        self._firsts = [request.sequences[0] for request in requests]
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": backend.name}
        if grammar:
            matcher = backend.grammars.start(grammar, may_stop=not body.ignore_eos)
            for sequence in self.sequences:
                sequence.constraint = matcher.copy()

    @abstractmethod
    def choice(self, update: Update) -> Json:
        """A whole choice, from its only update."""

    @abstractmethod
    def pieces(self, update: Update) -> Iterator[Json]:
        """What an update adds to a streamed choice."""

    async def whole(self, updates: AsyncIterator[Update]) -> Json:
        ended = sorted([update async for update in updates], key=lambda update: update.choice)
        ordered = await asyncio.to_thread(lambda: [{"index": each.choice, **self.choice(each)} for each in ended])
        return {**self._head, "object": self.whole_object, "choices": ordered, "usage": self.usage()}

    async def chunks(self, updates: AsyncIterator[Update]) -> AsyncIterator[Json]:
        head = {**self._head, "object": self.chunk_object} | ({"usage": None} if self._wants_usage else {})
        async for update in updates:
            for piece in self.pieces(update):
                yield {**head, "choices": [{"index": update.choice, **piece}]}
        if self._wants_usage:
            yield {**head, "choices": [], "usage": self.usage()}

    def count_generated(self) -> int:
        return sum(len(sequence.tokens) - sequence.prompt_length for sequence in self.sequences)

    def usage(self) -> Json:
        prompt, generated = sum(first.prompt_length for first in self._firsts), self.count_generated()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens or 0 for first in self._firsts)},
        }
