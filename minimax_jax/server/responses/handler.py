"""`/v1/responses`."""

import itertools
from collections.abc import Iterable, Iterator

from minimax_jax.chat.reasoning import ReasoningEnd
from minimax_jax.server.backend import Backend
from minimax_jax.server.blocks import Block, Reply
from minimax_jax.server.errors import ApiError
from minimax_jax.server.fields import Json
from minimax_jax.server.handler import Handler
from minimax_jax.server.jobs import Update
from minimax_jax.server.responses.items import full_name, pack
from minimax_jax.server.responses.protocol import ResponsesBody

_TEXTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


class ResponsesHandler(Handler):
    body: ResponsesBody

    def __init__(self, backend: Backend, body: ResponsesBody) -> None:
        limits = {"max_tokens": body.max_output_tokens, "structured_outputs": body.text.format.enforced}
        super().__init__(
            backend, body, [body.chat().start(backend, body.sampling(backend.requests.default_params(), **limits))]
        )
        self._reply, self._numbers = Reply(self.requests[0].turn), itertools.count()
        self._names = {
            full_name(each["name"], space): {"name": each["name"], "namespace": space}
            for each, space in body.functions
            if space
        }

    def whole(self, updates: list[Update]) -> Json:
        self._reply.read(updates[0])
        return self._finished()

    def opening(self) -> list[Json]:
        return [{"type": f"response.{stage}", "response": self._response()} for stage in ("created", "in_progress")]

    def events(self, update: Update) -> Iterator[Json]:
        for phase, block, text in self._reply.feed(update):
            item = {"output_index": block.index}
            place = item | {"item_id": self._item_id(block)} | ({} if block.kind == "call" else {"content_index": 0})
            name = f"response.{_TEXTS[block.kind]}"
            logprobs: Json = {"logprobs": []} if block.kind == "content" else {}
            if phase == "start":
                yield {"type": "response.output_item.added", **item, "item": self._item(block, done=False)}
                if block.kind != "call":
                    yield {"type": "response.content_part.added", **place, "part": _part(block)}
            elif phase == "delta":
                yield {"type": f"{name}.delta", **place, "delta": text, **logprobs}
            else:
                whole = {"arguments": block.text, "name": block.name} if block.kind == "call" else {"text": block.text}
                yield {"type": f"{name}.done", **place, **whole, **logprobs}
                if block.kind != "call":
                    yield {"type": "response.content_part.done", **place, "part": _part(block)}
                yield {"type": "response.output_item.done", **item, "item": self._item(block)}

    def ending(self, error: ApiError | None) -> str:
        if error is None:
            return self.encode([{"type": f"response.{(response := self._finished())['status']}", "response": response}])
        # The reference has the error's fields in the event itself, and the clients look for them under "error".
        flat = {"type": "error", "message": str(error), "code": error.code, "param": error.param} | error.for_openai
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        failed = self._response() | {"status": "failed", "error": cause}
        return self.encode([flat, {"type": "response.failed", "response": failed}])

    def keep_alive(self) -> str:
        """Some clients count only events as signs of life, and not comments."""
        return self.encode(self.opening()[1:])

    def encode(self, events: Iterable[Json]) -> str:
        return super().encode(event | {"sequence_number": next(self._numbers)} for event in events)

    def _response(self) -> Json:
        body, params = self.body, self.sequences[0].params
        echoed = {name: getattr(body, name) for name in ("tools", "tool_choice", "parallel_tool_calls", "metadata")}
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.backend.name,
            "status": "in_progress",
            "output": [],
            "store": False,
            "instructions": body.instructions or None,
            "max_output_tokens": body.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **echoed,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def _finished(self) -> Json:
        prompt, cached, generated = self.usage
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning()},
            "total_tokens": prompt + generated,
        }
        cut_off = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        output = [self._item(block) for block in self._reply.blocks]
        status = cut_off if self.sequences[0].finish_reason == "length" else {"status": "completed"}
        return self._response() | status | {"output": output, "usage": usage}

    def _count_reasoning(self) -> int:
        (sequence,), turn = self.sequences, self.requests[0].turn
        assert turn is not None
        (end := ReasoningEnd(turn)).feed(text := sequence.reply.text)
        if not any(block.kind == "reasoning" for block in self._reply.blocks):
            return 0
        if not end.found:
            return self.usage.generated
        size, spelled = len(text[: end.position].encode()), self.backend.token_bytes
        return sum(total <= size for total in itertools.accumulate(len(spelled[each]) for each in sequence.generated))

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id}{block.index:x}"

    def _item(self, block: Block, done: bool = True) -> Json:
        status = "incomplete" if block.cut_off else "completed" if done else "in_progress"
        head = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            name = self._names.get(block.name, {"name": block.name})
            return head | {"type": "function_call", "call_id": block.call_id, **name, "arguments": block.text}
        if block.kind == "content":
            return head | {"type": "message", "role": "assistant", "content": [_part(block)] * done}
        packed = pack(block.text) if done and "reasoning.encrypted_content" in self.body.include else None
        return head | {
            "type": "reasoning",
            "summary": [],
            "content": [_part(block)] * done,
            "encrypted_content": packed,
        }


def _part(block: Block) -> Json:
    extra: Json = {"annotations": [], "logprobs": []} if block.kind == "content" else {}
    return {"type": _TEXTS[block.kind], "text": block.text, **extra}
