"""What the engine returns, in vLLM's shapes."""

import operator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from jaxtyping import Int

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model itself, before any temperature, filter or penalty."""

    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None


TokenLogprobs = dict[int, Logprob]
"""The token at one position, then the likeliest others, by id."""


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    """The requested stop string or stop token that ended the reply, if one did."""
    message: dict[str, Any] | None = field(default=None, compare=False)
    """In a chat, the text as an OpenAI-style message, with its `content`, `reasoning_content` and `tool_calls`."""
    routed_experts: Int[np.ndarray, "prompt+reply-1 moe_layers chosen"] | None = field(default=None, compare=False)
    """With `enable_return_routed_experts`, those of each token that was fed."""


@dataclass(frozen=True)
class RequestMetrics:
    """Readings of `time.monotonic`, in seconds."""

    arrival_time: float
    first_token_time: float
    finished_time: float


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None
    """The first entry is None, since nothing predicts the first token."""
    outputs: list[CompletionOutput]
    finished: bool = True
    metrics: RequestMetrics | None = field(default=None, compare=False)
    num_cached_tokens: int = field(default=0, compare=False)
    """The prompt's tokens that came from the prefix cache."""


@dataclass
class SpecDecodingStats:
    """The drafts that have been verified, and how much of them was accepted."""

    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_accepted_tokens_per_pos: list[int] = field(default_factory=list)

    @property
    def mean_acceptance_length(self) -> float:
        """The tokens that a step with a draft gives a sequence, the target's own included."""
        return 1 + self.num_accepted_tokens / max(self.num_drafts, 1)

    def observe_draft(self, drafted: int, accepted: int) -> None:
        self.num_drafts += 1
        self.num_draft_tokens += drafted
        self.num_accepted_tokens += accepted
        for place in range(accepted):
            self.num_accepted_tokens_per_pos[place] += 1

    def since(self, earlier: "SpecDecodingStats") -> "SpecDecodingStats":
        return SpecDecodingStats(
            self.num_drafts - earlier.num_drafts,
            self.num_draft_tokens - earlier.num_draft_tokens,
            self.num_accepted_tokens - earlier.num_accepted_tokens,
            list(map(operator.sub, self.num_accepted_tokens_per_pos, earlier.num_accepted_tokens_per_pos)),
        )

    def __str__(self) -> str:
        return (
            f"{self.num_accepted_tokens} of {self.num_draft_tokens} drafted tokens were accepted, "
            f"{self.mean_acceptance_length:.2f} tokens for each of {self.num_drafts} drafts"
        )
