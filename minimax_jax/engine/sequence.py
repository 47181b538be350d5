"""One completion, from its prompt to its last token."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, UInt32

from minimax_jax.engine.text import ReplyText
from minimax_jax.outputs import CompletionOutput, FinishReason, TokenLogprobs
from minimax_jax.params import SamplingParams


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, then the reply so far."""
    params: SamplingParams
    key: UInt32[np.ndarray, " 2"]
    max_length: int
    max_chunk: int
    """The most tokens that one step may feed."""
    reply: ReplyText
    prompt_length: int = field(init=False)

    computed: int = 0
    """The number of tokens in the cache, once the steps that have been launched end."""
    unread: int = 0
    """The number of tokens that those steps will add to `tokens`."""
    pages: list[int] = field(default_factory=list)
    slot: int = -1

    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    prompt_logits: list[Float32[np.ndarray, " vocab"]] | None = None
    """If not None, the sequence is only scored: it collects the logits after each token, and has no reply."""
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    failure: Exception | None = None

    arrival_time: float = field(default_factory=time.monotonic)
    first_token_time: float = 0.0
    last_token_time: float = 0.0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.failure is not None

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def unscored(self, end: int) -> range:
        """The prompt positions before `end` whose logits are still wanted. After a preemption, some are known."""
        if self.prompt_logits is not None:
            return range(len(self.prompt_logits), end)
        if self.prompt_logprobs is not None:
            return range(len(self.prompt_logprobs) - 1, min(end, self.prompt_length - 1))
        return range(0)

    def append(self, token: int, model_stops: tuple[int, ...]) -> None:
        """Add a sampled token, and finish if it ends the reply."""
        self.tokens.append(token)
        self.last_token_time = time.monotonic()
        self.first_token_time = self.first_token_time or self.last_token_time
        if token in (self.params.stop_token_ids or ()):
            self.finish_reason, self.stop_reason = "stop", token
        elif token in model_stops and not self.params.ignore_eos:
            self.finish_reason = "stop"
        elif (stop := self.reply.add(token)) is not None:
            self.finish_reason, self.stop_reason = "stop", stop
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
        if self.finished:
            self.reply.close()

    def output(self, index: int) -> CompletionOutput:
        tokens, logprobs = self.generated, self.logprobs
        total = None if logprobs is None else sum(each[t].logprob for t, each in zip(tokens, logprobs, strict=True))
        return CompletionOutput(index, self.reply.text, tokens, total, logprobs, self.finish_reason, self.stop_reason)


class Chunk(NamedTuple):
    """The tokens of a sequence that one step feeds."""

    sequence: Sequence
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def emits(self) -> bool:
        """Whether the logits after this chunk choose a new token. Launching the chunk outdates it."""
        return self.end == self.sequence.length
