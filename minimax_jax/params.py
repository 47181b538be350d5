"""What a request asks of the engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from minimax_jax.errors import InputError, check_integer
from minimax_jax.sampling import RANGES, check_range

MAX_LOGPROBS = 20


@dataclass(kw_only=True)
class SamplingParams:
    """How to continue a prompt. The names, meanings and defaults are vLLM's."""

    n: int = 1
    """The number of independent completions."""
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1 keeps every token."""
    min_p: float = 0.0
    seed: int | None = None
    """Fixes the random draws, whatever else the engine is running."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = 16
    """None runs until the context is full."""
    stop: str | Sequence[str] | None = None
    """Text that ends the reply, and is left out of it."""
    stop_token_ids: Sequence[int] | None = None
    """Tokens that end the reply, besides the model's own. The token stays in `token_ids` but not in the text."""
    ignore_eos: bool = False
    """Carry on past the model's own stop tokens."""
    logprobs: int | None = None
    """Report each generated token's log-probability, and those of this many best tokens."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        for name in RANGES:
            if np.ndim(value := getattr(self, name)):
                raise InputError(f"{name} must be one number, not {value!r}.")
            check_range(name, value)
        check_integer("n", self.n, least=1)
        for name, least in [("max_tokens", 1), ("seed", 0), ("logprobs", 0), ("prompt_logprobs", 0)]:
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, least=least)
                if name.endswith("logprobs") and value > MAX_LOGPROBS:
                    raise InputError(f"{name} can be at most {MAX_LOGPROBS}, not {value}. `LLM.logits` gives them all.")
        for name in ("ignore_eos", "skip_special_tokens"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {value!r}.")

        self.stop = _as_list("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(f"stop must be a non-empty string or a list of them, not {self.stop!r}.")
        self.stop_token_ids = _as_list("stop_token_ids", self.stop_token_ids)
        for token in self.stop_token_ids:
            check_integer("Each of stop_token_ids", token, least=0)


def _as_list(name: str, values: Iterable | None) -> list:
    if values is not None and not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not {values!r}.")
    return [] if values is None else list(values)
