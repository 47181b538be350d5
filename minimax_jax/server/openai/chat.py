"""`/v1/chat/completions`."""

from collections.abc import Iterator

from minimax_jax.outputs import Logprob
from minimax_jax.server.backend import Backend
from minimax_jax.server.blocks import Event, Reply
from minimax_jax.server.fields import Json
from minimax_jax.server.jobs import Update
from minimax_jax.server.openai.handler import LEAST_LOGPROB, ChoicesHandler
from minimax_jax.server.openai.protocol import ChatBody

_OPENING, _CLOSING = "<think>\n", "\n</think>\n\n"


class ChatHandler(ChoicesHandler):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, backend: Backend, body: ChatBody) -> None:
        params = body.sampling(
            backend.requests.default_params(),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        super().__init__(backend, body, [body.chat().start(backend, params)])
        self._replies = [Reply(self.requests[0].turn) for _ in self.sequences]
        self._split = backend.options.splits_reasoning if body.reasoning_split is None else body.reasoning_split
        self._prompt = {"prompt_token_ids": self.sequences[0].prompt} if body.return_token_ids else {}

    def whole(self, updates: list[Update]) -> Json:
        return super().whole(updates) | self._prompt

    def events(self, update: Update) -> Iterator[Json]:
        for event in super().events(update):
            yield event | self._prompt
            self._prompt = {}

    def choice(self, update: Update) -> Json:
        (reply := self._replies[update.choice]).read(update)
        message = reply.parser.message
        if (reasoning := message.pop("reasoning_content", None)) is not None and self._split:
            message |= self._reasoning(reasoning)
        elif reasoning:
            message["content"] = _OPENING + reasoning + _CLOSING + (message["content"] or "")
        choice = {"message": message, "logprobs": self._logprobs(update), "finish_reason": self._reason(update)}
        return choice | self.token_ids(update)

    def pieces(self, update: Update) -> Iterator[Json]:
        empty: Json = {"delta": {}, "logprobs": None, "finish_reason": None}
        if not update.positions.start:
            # OpenAI's client would count any logprobs of a choice's first chunk twice.
            yield empty | {"delta": {"role": "assistant", "content": ""}}
        deltas = list(filter(None, map(self._delta, self._replies[update.choice].feed(update))))
        tokens = {"logprobs": self._logprobs(update)} | self.token_ids(update)
        for delta in deltas or [{}] * any(tokens.values()):
            yield empty | tokens | {"delta": delta}
            tokens = {}
        if update.finish_reason:
            yield empty | {"finish_reason": self._reason(update)}

    def _reasoning(self, text: str) -> Json:
        """Under each name that clients read it by."""
        details = {"reasoning_details": [{"type": "reasoning.text", "index": 0, "text": text}]}
        return {"reasoning_content": text, "reasoning": text, **(details if self.body.reasoning_split else {})}

    def _delta(self, event: Event) -> Json:
        phase, block, text = event
        if block.kind == "reasoning" and not self._split:
            return {"content": {"start": _OPENING, "delta": text, "stop": _CLOSING}[phase]}
        if block.kind == "call" and phase == "start":
            call = {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": ""}}
            return {"tool_calls": [{"index": block.call_index, **call}]}
        if phase != "delta":
            return {}
        if block.kind == "call":
            return {"tool_calls": [{"index": block.call_index, "function": {"arguments": text}}]}
        return self._reasoning(text) if block.kind == "reasoning" else {"content": text}

    def _reason(self, update: Update) -> str | None:
        called = update.finish_reason == "stop" and self._replies[update.choice].parser.made_calls
        return "tool_calls" if called else update.finish_reason

    def _logprobs(self, update: Update) -> Json | None:
        sequence = self.sequences[update.choice]
        if sequence.logprobs is None:
            return None
        content = []
        for position in update.positions:
            token, found = sequence.tokens[sequence.prompt_length + position], sequence.logprobs[position]
            best = sorted(found, key=lambda other, found=found: found[other].rank)[: self.body.top_logprobs]  # type: ignore[misc]
            others = [self._entry(other, found[other]) for other in best]
            content.append({**self._entry(token, found[token]), "top_logprobs": others})
        return {"content": content}

    def _entry(self, token: int, found: Logprob) -> Json:
        spelled, logprob = self.backend.token_bytes[token], max(found.logprob, LEAST_LOGPROB)
        return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": list(spelled)}
