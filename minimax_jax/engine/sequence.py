"""One completion, from its prompt to its last token."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Float32, Int, UInt32

from minimax_jax.config.sampling import SamplingParams
from minimax_jax.engine.detokenizer import ReplyText
from minimax_jax.errors import InputError
from minimax_jax.multimodal.segments import Placeholder, within
from minimax_jax.outputs import CompletionOutput, FinishReason, TokenLogprobs


class Constraint(Protocol):
    """Limits one reply's tokens, as a grammar does."""

    allowed: UInt32[np.ndarray, " vocab/32"]
    """A bit for each token that may come next, lowest first."""

    def copy(self) -> Self: ...

    def accept(self, token: int) -> bool:
        """Move past a token, and say whether the reply is complete."""

    @staticmethod
    def look_ahead(batch: list[Any]) -> list[InputError | None]:
        """Bring `allowed` up to date in several of this class at once. An error fails its own sequence alone."""


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, then the reply so far. Until there is a reply, the completions of one prompt share this list."""
    params: SamplingParams
    key: UInt32[np.ndarray, " 2"]
    max_length: int
    max_chunk: int
    """The most tokens that one step may feed."""
    reply: ReplyText
    constraint: Constraint | None = None
    cache_salt: str = ""
    """It shares cached prefixes only with sequences that have the same."""
    placeholders: list[Placeholder] = field(default_factory=list)
    """Where the prompt has images and video, in order."""
    prompt_length: int = field(init=False)

    computed: int = 0
    """The number of tokens in the cache, once the steps that have been launched end."""
    unread: int = 0
    """The number of tokens that those steps will add to `tokens`."""
    unverified: int = 0
    """The drafted tokens in those steps. Both numbers leave them out until it is known which were accepted."""
    group: int = 0
    """That of the devices which hold it. Its pages, slot and snapshot are numbered within the group."""
    pages: list[int] = field(default_factory=list)
    slot: int = -1
    snapshot: int = -1
    """The snapshot that holds the lightning state after `computed` tokens, if the slot does not."""
    prefixes: list[bytes] = field(default_factory=list)
    """For each full page so far, a digest of all the tokens up to its end."""
    published: int = 0
    """The number of `pages` that other sequences can find."""
    reused: int = 0
    """The number of tokens that came from the prefix cache, the last time that the sequence started."""
    cached_tokens: int | None = None
    """The same for the first time, which is what a caller is told."""
    edges: list[int] = field(default_factory=list)
    """The positions at which its prefill should leave a snapshot, in rising order."""

    drafted: int = 0
    """The length of the draft that those steps will leave on the devices."""
    draft: list[int] = field(default_factory=list)
    """The one that was made to follow `tokens`."""
    acceptance: float = 0.7
    """A moving average of how often a drafted token was right, if those before it were."""

    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    prompt_logits: list[Float32[np.ndarray, " vocab"]] | None = None
    """If not None, the sequence is only scored: it collects the logits after each token, and has no reply."""
    routed_experts: Int[np.ndarray, "tokens moe_layers chosen"] | None = None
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

    def allowed(self, drafts: int) -> Iterator[UInt32[np.ndarray, " vocab/32"]]:
        """What its constraint allows next, and then after each of so many drafted tokens that it can accept."""
        if self.constraint is None:
            return
        yield (ahead := self.constraint).allowed
        for place, token in enumerate(self.draft[:drafts]):
            if token < 0 or not int(ahead.allowed[token // 32]) >> token % 32 & 1:
                return
            ahead = ahead if place else ahead.copy()
            if ahead.accept(token) or ahead.look_ahead([ahead])[0]:
                return
            yield ahead.allowed

    def append(self, token: int, model_stops: tuple[int, ...]) -> None:
        """Add a sampled token, and finish if it ends the reply."""
        if len(self.tokens) == self.prompt_length:
            self.tokens = self.tokens.copy()
        self.tokens.append(token)
        self.last_token_time = time.monotonic()
        self.first_token_time = self.first_token_time or self.last_token_time
        if token in (self.params.stop_token_ids or ()):
            self.finish_reason, self.stop_reason = "stop", token
            if self.params.include_stop_str_in_output:
                self.reply.add(token)
        elif token in model_stops and not self.params.ignore_eos:
            self.finish_reason = "stop"
        elif (stop := self.reply.add(token)) is not None:
            self.finish_reason, self.stop_reason = "stop", stop
        elif self.constraint and self.constraint.accept(token):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
        if self.finished:
            self.reply.close()
            self.constraint = None

    def output(self, index: int) -> CompletionOutput:
        tokens, logprobs = self.generated, self.logprobs
        total = None if logprobs is None else sum(each[t].logprob for t, each in zip(tokens, logprobs, strict=True))
        ending = self.finish_reason, self.stop_reason
        return CompletionOutput(index, self.reply.text, tokens, total, logprobs, *ending, None, self.routed_experts)


class Chunk(NamedTuple):
    """The tokens of a sequence that one step feeds."""

    sequence: Sequence
    start: int
    end: int
    emits: bool
    """Whether the logits after this chunk choose a new token."""
    source: int
    target: int
    """The rows of the pool that the lightning state comes from and goes to."""
    drafts: int = 0
    """The most drafted tokens that follow its own, to be verified."""

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def placeholders(self) -> Iterator[Placeholder]:
        return within(self.sequence.placeholders, self.start, self.end)


class Fork(NamedTuple):
    """What is copied for a completion to go on from another's prompt: a page, and a lightning state."""

    page: int
    new_page: int
    state: int
    new_state: int
