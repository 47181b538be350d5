"""`/v1/chat/completions`."""

import itertools
from collections.abc import Iterator

from minimax_jax.chat.grammar import chat_grammar
from minimax_jax.chat.parser import Kind, Part, ReplyParser
from minimax_jax.chat.turn import Turn
from minimax_jax.outputs import Logprob
from minimax_jax.server.backend import Backend
from minimax_jax.server.jobs import Update
from minimax_jax.server.openai.handler import LEAST_LOGPROB, Handler, within_limit
from minimax_jax.server.openai.protocol import ChatBody, Json, NamedTool
from minimax_jax.structured.schema import Function

_OPENING, _CLOSING = "<think>\n", "\n</think>\n\n"


def grammar_for(turn: Turn, body: ChatBody) -> str | None:
    functions = [Function(each.name, each.parameters, bool(each.strict)) for each in body.callable]
    several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool)
    return chat_grammar(turn, body.response_format.enforced, functions, must_call=body.must_call, several=several)


class ChatHandler(Handler):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, backend: Backend, body: ChatBody) -> None:
        self._best, self._split = body.top_logprobs, body.reasoning_split
        params = body.sampling(
            backend.requests.default_params(),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        tools = None if body.tool_choice == "none" else body.tools
        request = backend.requests.chat("The prompt", body.messages, params, tools, body.chat_template_kwargs)
        assert request.turn is not None
        super().__init__(backend, body, within_limit([request]), grammar_for(request.turn, body))
        self._parsers = [ReplyParser(request.turn) for _ in self.sequences]
        self._calls, self._thinking = [0] * len(self.sequences), [False] * len(self.sequences)

    def choice(self, update: Update) -> Json:
        parser = self._parsers[update.choice]
        parser.feed(update.text, last=True)
        message = parser.message
        if (reasoning := message.pop("reasoning_content", None)) is not None and self._split is not False:
            message |= self._reasoning(reasoning)
        elif reasoning:
            message["content"] = _OPENING + reasoning + _CLOSING + (message["content"] or "")
        return {"message": message, "logprobs": self._logprobs(update), "finish_reason": self._reason(update)}

    def pieces(self, update: Update) -> Iterator[Json]:
        parts = self._parsers[update.choice].feed(update.text, last=update.finish_reason is not None)
        if self._split is False:
            parts = list(self._inline(update, parts))
        if not update.positions.start:
            # OpenAI's client would count any logprobs of a choice's first chunk twice.
            yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        deltas: list[Json] = []
        for kind, run in itertools.groupby(parts, key=lambda part: part.kind):
            texts = [part.text for part in run]
            deltas += [
                self._delta(update.choice, kind, text) for text in (texts if kind == "call" else ["".join(texts)])
            ]
        logprobs = self._logprobs(update)
        for delta in deltas or [{}] * bool(logprobs):
            yield {"delta": delta, "logprobs": logprobs, "finish_reason": None}
            logprobs = None
        if update.finish_reason:
            yield {"delta": {}, "logprobs": None, "finish_reason": self._reason(update)}

    def _inline(self, update: Update, parts: list[Part]) -> Iterator[Part]:
        """The same parts, with the reasoning as content between tags."""
        for kind, text in [*parts, *[Part("content", "")] * bool(update.finish_reason)]:
            if (thinking := kind == "reasoning") != self._thinking[update.choice]:
                self._thinking[update.choice] = thinking
                yield Part("content", _OPENING if thinking else _CLOSING)
            if text:
                yield Part("content" if thinking else kind, text)

    def _reasoning(self, text: str) -> Json:
        """Under each name that clients read it by."""
        details = {"reasoning_details": [{"type": "reasoning.text", "index": 0, "text": text}]} if self._split else {}
        return {"reasoning_content": text, "reasoning": text, **details}

    def _delta(self, choice: int, kind: Kind, text: str) -> Json:
        if kind in ("reasoning", "content"):
            return self._reasoning(text) if kind == "reasoning" else {"content": text}
        self._calls[choice] += kind == "call"
        index = self._calls[choice] - 1
        if kind == "arguments":
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
        call = {"id": self._parsers[choice].call_id(index), "type": "function"}
        return {"tool_calls": [{"index": index, **call, "function": {"name": text, "arguments": ""}}]}

    def _reason(self, update: Update) -> str | None:
        called = update.finish_reason == "stop" and self._parsers[update.choice].made_calls
        return "tool_calls" if called else update.finish_reason

    def _logprobs(self, update: Update) -> Json | None:
        sequence = self.sequences[update.choice]
        if sequence.logprobs is None:
            return None
        content = []
        for position in update.positions:
            token, found = sequence.tokens[sequence.prompt_length + position], sequence.logprobs[position]
            best = sorted(found, key=lambda other, found=found: found[other].rank)[: self._best]  # type: ignore[misc]
            others = [self._entry(other, found[other]) for other in best]
            content.append({**self._entry(token, found[token]), "top_logprobs": others})
        return {"content": content}

    def _entry(self, token: int, found: Logprob) -> Json:
        spelled, logprob = self.token_bytes[token], max(found.logprob, LEAST_LOGPROB)
        return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": list(spelled)}
