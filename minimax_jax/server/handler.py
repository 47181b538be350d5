"""What every route does: from the updates of a request's sequences to a response, whole or streamed."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple

from minimax_jax.engine.requests import Request
from minimax_jax.server.backend import Backend
from minimax_jax.server.errors import ApiError, as_api_error
from minimax_jax.server.fields import Json
from minimax_jax.server.jobs import Update

MOST_TOKENS = 2**24
"""Of one request's prompts. Each choice holds its own, and each of a token's logprobs counts as one more."""


class Usage(NamedTuple):
    prompt: int
    cached: int
    generated: int


class Handler:
    """Making one tokenizes the prompts and compiles the grammar, so that is done off the event loop.

    By default a stream has the framing of Anthropic's and of Responses, in which each event is named by its type.
    """

    def __init__(self, backend: Backend, body: Any, requests: Iterable[Request] = ()) -> None:
        self.backend, self.body, self.requests = backend, body, _within_limit(requests)
        self.sequences = [sequence for request in self.requests for sequence in request.sequences]
        self.id, self.created = secrets.token_hex(12), int(time.time())

    @property
    def usage(self) -> Usage:
        firsts = [request.sequences[0] for request in self.requests]
        generated = sum(len(sequence.tokens) - sequence.prompt_length for sequence in self.sequences)
        return Usage(
            sum(each.prompt_length for each in firsts), sum(each.cached_tokens or 0 for each in firsts), generated
        )

    def whole(self, updates: list[Update]) -> Json:
        """From each choice's only update, in order."""
        raise NotImplementedError

    def opening(self) -> Iterable[Json]:
        return ()

    def events(self, update: Update) -> Iterable[Json]:
        raise NotImplementedError

    def ending(self, error: ApiError | None) -> str:
        """Once the status has gone out, an error can only be among the last events."""
        raise NotImplementedError

    def keep_alive(self) -> str:
        raise NotImplementedError

    def encode(self, events: Iterable[Json]) -> str:
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)

    async def stream(self, updates: AsyncIterator[Update | None]) -> AsyncIterator[str]:
        """Proxies and agents give up on a stream that is silent, as it is during a long prefill."""
        failure, spoke, interval = None, time.monotonic(), self.backend.options.ping_interval
        try:
            yield self.encode(self.opening())
            async for update in updates:
                text, now = self.encode(self.events(update)) if update else "", time.monotonic()
                if text or not update or now - spoke >= interval:
                    yield text or self.keep_alive()
                    spoke = now
        except Exception as error:
            failure = as_api_error(error)
        yield self.ending(failure)


def _within_limit(requests: Iterable[Request]) -> list[Request]:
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
