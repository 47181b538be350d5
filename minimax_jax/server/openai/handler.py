"""The shapes that chat completions and completions share."""

import json
from collections.abc import Iterable, Iterator

from minimax_jax.server.errors import ApiError
from minimax_jax.server.fields import Json
from minimax_jax.server.handler import Handler
from minimax_jax.server.jobs import Update

LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


class ChoicesHandler(Handler):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def choice(self, update: Update) -> Json:
        """A whole choice, from its only update."""
        raise NotImplementedError

    def pieces(self, update: Update) -> Iterator[Json]:
        """What an update adds to a streamed choice."""
        raise NotImplementedError

    def whole(self, updates: list[Update]) -> Json:
        choices = [{"index": update.choice, **self.choice(update)} for update in updates]
        return self._head(self.whole_object) | {"choices": choices, "usage": self._usage()}

    def events(self, update: Update) -> Iterator[Json]:
        head = self._head(self.chunk_object) | ({"usage": None} if self.body.stream_options.include_usage else {})
        return (head | {"choices": [{"index": update.choice, **piece}]} for piece in self.pieces(update))

    def ending(self, error: ApiError | None) -> str:
        usage = [self._head(self.chunk_object) | {"choices": [], "usage": self._usage()}]
        last = [error.for_openai] if error else usage * self.body.stream_options.include_usage
        return self.encode(last) + "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def encode(self, events: Iterable[Json]) -> str:
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events)

    def token_ids(self, update: Update) -> Json:
        """The update's, if they are asked for."""
        sequence = self.sequences[update.choice]
        ids = [sequence.tokens[sequence.prompt_length + at] for at in update.positions]
        return {"token_ids": ids} if self.body.return_token_ids else {}

    def _head(self, kind: str) -> Json:
        return {"id": self.id_prefix + self.id, "created": self.created, "model": self.backend.name, "object": kind}

    def _usage(self) -> Json:
        prompt, cached, generated = self.usage
        counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}
