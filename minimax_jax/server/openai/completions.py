"""`/v1/completions`."""

import codecs
from collections.abc import Iterator
from typing import Any

from minimax_jax.outputs import TokenLogprobs
from minimax_jax.server.backend import Backend
from minimax_jax.server.fields import Json
from minimax_jax.server.handler import Usage
from minimax_jax.server.jobs import Update
from minimax_jax.server.openai.handler import LEAST_LOGPROB, ChoicesHandler
from minimax_jax.server.openai.protocol import CompletionBody


class CompletionHandler(ChoicesHandler):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, backend: Backend, body: CompletionBody) -> None:
        maker = backend.requests
        # With max_tokens 0 the engine still samples a token, which is not reported.
        params = body.sampling(maker.default_params(), max_tokens=body.max_tokens or 1, logprobs=body.logprobs)
        params.prompt_logprobs = body.logprobs if body.echo else None
        requests = (
            maker.completion(f"Prompt {index}", each if isinstance(each, str) else {"prompt_token_ids": each}, params)
            for index, each in enumerate(body.prompt)
        )
        super().__init__(backend, body, requests)
        decode = maker.need_tokenizer().decode
        self._echoes = [(each.text or decode(each.sequences[0].prompt)) if body.echo else "" for each in self.requests]
        self._offsets = [_Offsets() for _ in self.sequences]
        for sequence in self.sequences:
            # Any choice may be the first to be sent, so each scores the prompt for itself.
            sequence.prompt_logprobs = None if params.prompt_logprobs is None else [None]

    def choice(self, update: Update) -> Json:
        sequence, echoing = self.sequences[update.choice], self.body.echo and not update.positions.start
        if not self.body.max_tokens:
            update = update._replace(text="", positions=range(0), finish_reason="length")
        text, logprobs = self._echoes[update.choice // self.body.n] * echoing + update.text, None
        if sequence.logprobs is not None:
            scored = list(zip(sequence.prompt, sequence.prompt_logprobs or (), strict=True)) if echoing else []
            scored += [(sequence.tokens[sequence.prompt_length + at], sequence.logprobs[at]) for at in update.positions]
            logprobs = self._logprobs(scored, self._offsets[update.choice])
        prompt = (
            {"prompt_token_ids": sequence.prompt} if self.body.return_token_ids and not update.positions.start else {}
        )
        return (
            {"text": text, "logprobs": logprobs, "finish_reason": update.finish_reason}
            | self.token_ids(update)
            | prompt
        )

    def pieces(self, update: Update) -> Iterator[Json]:
        if any((piece := self.choice(update)).values()):
            yield piece

    @property
    def usage(self) -> Usage:
        return super().usage if self.body.max_tokens else super().usage._replace(generated=0)

    def _logprobs(self, scored: list[tuple[int, TokenLogprobs | None]], offsets: "_Offsets") -> Json:
        def named(found: TokenLogprobs) -> dict[str, float]:
            return {self._spell(token): max(each.logprob, LEAST_LOGPROB) for token, each in found.items()}

        return {
            "tokens": [self._spell(token) for token, _ in scored],
            "token_logprobs": [found and max(found[token].logprob, LEAST_LOGPROB) for token, found in scored],
            "top_logprobs": [found and named(found) for _, found in scored],
            "text_offset": [offsets.next(self.backend.token_bytes[token]) for token, _ in scored],
        }

    def _spell(self, token: int) -> str:
        """Tokens are keys here, so those that are no whole characters must still differ."""
        try:
            return self.backend.token_bytes[token].decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.backend.token_bytes[token])


class _Offsets:
    """The character at which each token of a text begins."""

    def __init__(self) -> None:
        self._decoder: Any = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def next(self, token: bytes) -> int:
        start, self._length = self._length, self._length + len(self._decoder.decode(token))
        return start
