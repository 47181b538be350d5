"""What a request asks of the engine."""

import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from minimax_jax.config.declaring import Options, option
from minimax_jax.errors import InputError, check_integer, known

MAX_LOGPROBS = 20
MOST_BIASED = 1024
"""Tokens in `logit_bias`, and stop tokens that `min_tokens` holds back."""
_OWN = "the checkpoint's"

RANGES: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "temperature": ("a number of at least 0 (0 is greedy)", lambda x: x >= 0),
    "top_p": ("a number above 0 and at most 1", lambda x: (x > 0) & (x <= 1)),
    "top_k": ("a positive integer, or 0 or -1 for no limit", lambda x: (x >= -1) & (x < 2**31) & (x % 1 == 0)),
    "min_p": ("a number from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    "presence_penalty": ("a number from -2 to 2", lambda x: abs(x) <= 2),
    "frequency_penalty": ("a number from -2 to 2", lambda x: abs(x) <= 2),
    "repetition_penalty": ("a number above 0 (1 is none)", lambda x: x > 0),
}


def check_range(name: str, value: Any) -> None:
    """Refuse a bad value of a sampling option, unless it is being traced."""
    array, (expected, accepts) = known(value), RANGES[name]
    if array is None:
        return
    numeric = jnp.issubdtype(array.dtype, jnp.integer) or jnp.issubdtype(array.dtype, jnp.floating)
    if not (numeric and np.all(abs(array) <= np.finfo(np.float32).max) and np.all(accepts(array.astype(np.float64)))):
        raise InputError(f"{name} must be {expected}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What a reply must be, after any reasoning. Give exactly one."""

    json: Mapping[str, Any] | str | None = None
    """A JSON schema, or its text."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In GBNF or Lark."""
    json_object: bool | None = None

    def __post_init__(self) -> None:
        kinds: dict[str, Any] = {"json": Mapping | str, "regex": str, "choice": list | tuple, "grammar": str}
        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        if len(given) != 1:
            raise InputError(f"structured_outputs needs exactly one of {', '.join(vars(self))}, and has {len(given)}.")
        ((name, value),) = given.items()
        sound = isinstance(value, kinds.get(name, bool))
        if not sound or (name == "choice" and not (value and all(isinstance(each, str) for each in value))):
            raise InputError(f"The {name} of structured_outputs cannot be {value!r:.80}.")


@dataclass(kw_only=True)
class SamplingParams(Options):
    """How to continue a prompt. The names, meanings and defaults are vLLM's."""

    title = "Sampling"
    n: int = option(1, "The number of independent completions.", least=1)
    temperature: float = option(1.0, "0 is greedy.", _OWN)
    top_p: float = option(1.0, "Keep the best tokens up to this probability.", _OWN)
    top_k: int = option(0, "Keep this many best tokens. 0 or -1 keeps them all.", _OWN)
    min_p: float = option(0.0, "Drop tokens under this share of the best.", _OWN)
    seed: int | None = option(None, "Fixes the random draws, whatever else is running.", least=0)
    presence_penalty: float = option(0.0, "From -2 to 2.")
    frequency_penalty: float = option(0.0, "From -2 to 2.")
    repetition_penalty: float = option(1.0, "1 is none.", _OWN)
    max_tokens: int | None = option(16, "The longest reply.", least=1)
    min_tokens: int = option(0, "Nothing stops a reply that is shorter.", least=0)
    stop: str | Sequence[str] | None = option(None, "Text that ends the reply, and is left out of it.", type=list[str])
    stop_token_ids: Sequence[int] | None = option(None, "Tokens that end it, besides the model's own.", type=list[int])
    include_stop_str_in_output: bool = option(False, "Keep what stopped the reply in its text.")
    ignore_eos: bool = option(False, "Carry on past the model's own stop tokens.")
    logprobs: int | None = option(None, "Report each token's log-probability, and this many best tokens'.", least=0)
    prompt_logprobs: int | None = option(None, "The same for the prompt's tokens.", least=0)
    skip_special_tokens: bool = option(True, "Leave special tokens out of the text.")
    logit_bias: Mapping[int, float] | None = option(None, "Added to these tokens' logits. From -100 to 100.")
    bad_words: Sequence[str] | None = option(None, "Words that the reply may not have.", type=list[str])
    structured_outputs: StructuredOutputsParams | None = option(None, "Holds the reply to a schema or a grammar.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in RANGES:
            if np.ndim(value := getattr(self, name)):
                raise InputError(f"{name} must be one number, not {value!r}.")
            check_range(name, value)
        for name in ("logprobs", "prompt_logprobs"):
            if (value := getattr(self, name) or 0) > MAX_LOGPROBS:
                raise InputError(f"{name} can be at most {MAX_LOGPROBS}, not {value}. `LLM.logits` gives them all.")

        self.stop = _as_list("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(f"stop must be a non-empty string or a list of them, not {self.stop!r}.")
        self.stop_token_ids = _as_list("stop_token_ids", self.stop_token_ids)
        for token in self.stop_token_ids:
            check_integer("Each of stop_token_ids", token, least=0)
        if self.min_tokens > (self.max_tokens or self.min_tokens):
            raise InputError(f"min_tokens is {self.min_tokens}, which is more than max_tokens, {self.max_tokens}.")
        self.bad_words = _as_list("bad_words", [self.bad_words] if isinstance(self.bad_words, str) else self.bad_words)
        if not all(isinstance(word, str) and word.strip() for word in self.bad_words):
            raise InputError(f"bad_words must be a list of words, not {self.bad_words!r:.80}.")
        self.logit_bias = _checked_bias(self.logit_bias or {})
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise InputError(
                f"structured_outputs must be a StructuredOutputsParams, not {self.structured_outputs!r:.80}."
            )


def _checked_bias(biases: Any) -> dict[int, float]:
    """JSON's keys are text, so a token's id may be too."""
    if not isinstance(biases, Mapping) or len(biases) > MOST_BIASED:
        raise InputError(f"logit_bias must map at most {MOST_BIASED} token ids to numbers, not {biases!r:.80}.")
    for token, bias in biases.items():
        if not (
            re.fullmatch(r"[0-9]{1,9}", str(token))
            and isinstance(bias, numbers.Real)
            and -100 <= cast(float, bias) <= 100
        ):
            raise InputError(
                f"logit_bias must map token ids to numbers from -100 to 100, not {token!r:.80} to {bias!r:.80}."
            )
    return {int(token): float(bias) for token, bias in biases.items()}


def _as_list(name: str, values: Iterable | None) -> list:
    if values is not None and not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not {values!r}.")
    return [] if values is None else list(values)
