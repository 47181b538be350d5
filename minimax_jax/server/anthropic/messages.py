"""`/v1/messages` and `/v1/messages/count_tokens`."""

import hashlib
from collections.abc import Iterator

from minimax_jax.chat.messages import read_arguments
from minimax_jax.config.sampling import StructuredOutputsParams
from minimax_jax.server.anthropic.protocol import CountBody, MessagesBody
from minimax_jax.server.backend import Backend
from minimax_jax.server.blocks import Block, Reply
from minimax_jax.server.errors import ApiError
from minimax_jax.server.fields import Json
from minimax_jax.server.handler import Handler
from minimax_jax.server.jobs import Update

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class CountHandler(Handler):
    def whole(self, updates: list[Update]) -> Json:
        body: CountBody = self.body
        return {"input_tokens": len(body.chat().encode(self.backend))}


class MessagesHandler(Handler):
    def __init__(self, backend: Backend, body: MessagesBody) -> None:
        format = body.output_config.format or body.output_format
        structured = format and StructuredOutputsParams(json=format.schema_)
        params = body.sampling(
            backend.requests.default_params(), stop=body.stop_sequences, structured_outputs=structured
        )
        super().__init__(backend, body, [body.chat().start(backend, params)])
        self._reply = Reply(self.requests[0].turn)

    def whole(self, updates: list[Update]) -> Json:
        content = list(map(_finished, self._reply.read(updates[0])))
        return self._message() | {"content": content, **self._stop(), "usage": self._usage()}

    def opening(self) -> list[Json]:
        """What the cache will supply is not known yet. The last event's counts replace these."""
        usage = self._usage() | {"input_tokens": self.usage.prompt, "cache_read_input_tokens": 0, "output_tokens": 0}
        return [{"type": "message_start", "message": self._message() | {"usage": usage}}]

    def events(self, update: Update) -> Iterator[Json]:
        for phase, block, text in self._reply.feed(update):
            head, (kind, key) = {"type": f"content_block_{phase}", "index": block.index}, _DELTAS[block.kind]
            if phase == "start":
                yield head | {"content_block": _empty(block)}
            elif phase == "delta":
                yield head | {"delta": {"type": kind, key: text}}
            else:
                if block.kind == "reasoning":
                    delta = {"type": "signature_delta", "signature": _signature(block)}
                    yield head | {"type": "content_block_delta", "delta": delta}
                yield head

    def ending(self, error: ApiError | None) -> str:
        if error:
            return self.encode([error.for_anthropic])
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self.encode([delta, {"type": "message_stop"}])

    def keep_alive(self) -> str:
        return self.encode([{"type": "ping"}])

    def _message(self) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.backend.name}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None}

    def _stop(self) -> Json:
        (sequence,) = self.sequences
        if sequence.finish_reason == "length":
            reason = "max_tokens" if self.usage.generated == self.body.max_tokens else "model_context_window_exceeded"
        else:
            reason = "stop_sequence" if sequence.stop_reason else "end_turn"
            reason = "tool_use" if self._reply.parser.made_calls else reason
        return {"stop_reason": reason, "stop_sequence": sequence.stop_reason if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        """Here the input leaves out what was read from the cache."""
        prompt, cached, generated = self.usage
        cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return {"input_tokens": prompt - cached, **cache, "output_tokens": generated}


def _empty(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    return (
        {"type": "text", "text": ""}
        if block.kind == "content"
        else {"type": "thinking", "thinking": "", "signature": ""}
    )


def _finished(block: Block) -> Json:
    if block.kind == "call":
        try:
            return _empty(block) | {"input": read_arguments(block.text)}
        except (TypeError, ValueError):  # An input must be an object, so what the model wrote is given as text.
            return {"type": "text", "text": f"{block.name}({block.text})"}
    thinking = {"thinking": block.text, "signature": _signature(block)}
    return _empty(block) | ({"text": block.text} if block.kind == "content" else thinking)


def _signature(block: Block) -> str:
    """Clients send back only thinking that has one. It is never checked."""
    return hashlib.sha256(block.text.encode()).hexdigest()
