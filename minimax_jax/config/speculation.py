"""vLLM's `speculative_config`."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from convert.drafts.opening import METHODS
from convert.io.files import StrPath
from minimax_jax.config.declaring import Options, option
from minimax_jax.config.dtypes import cache_dtype
from minimax_jax.errors import InputError, check_choice, check_integer

MOST_DRAFT_TOKENS, MOST_LOOKUP = 15, 32

_NOT_NEEDED = {
    "draft_tensor_parallel_size": "A draft is split over the target's devices.",
    "enable_adaptive_verification": "The length of drafts always follows their acceptance.",
    "attention_backend": "The option `kernels` chooses them.",
    "enforce_eager": "Every step is compiled.",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str = ""
    model: StrPath | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = None
    kv_cache_dtype: DTypeLike | None = None
    """Of the draft model's pages, if they are not to be as the target's."""
    draft_sample_method: str = "greedy"
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None

    def __post_init__(self) -> None:
        check_choice("speculative_config's method", self.method, ("ngram", *METHODS))
        check_choice("draft_sample_method", self.draft_sample_method, ["greedy"])
        cache_dtype(self.kv_cache_dtype or "auto", auto=jnp.float32)
        lookups = {"prompt_lookup_min": MOST_LOOKUP, "prompt_lookup_max": MOST_LOOKUP}
        for name, most in {"num_speculative_tokens": MOST_DRAFT_TOKENS, **lookups}.items():
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, least=1)
                if value > most:
                    raise InputError(f"{name} must be at most {most}, not {value}.")
        if self.lookup[0] > self.lookup[1]:
            raise InputError("prompt_lookup_min must be at most prompt_lookup_max.")
        if not isinstance(self.model, str | os.PathLike | None):
            raise InputError(f"speculative_config's model must be a folder or a Hub id, not {self.model!r}.")
        if self.revision and not self.model:
            raise InputError("speculative_config's revision is its `model`'s, and it has none. Leave revision out.")
        if self.method == "eagle3" and not self.model:
            raise InputError("The method eagle3 needs a `model` in speculative_config: the draft's folder or Hub id.")
        if self.method == "ngram" and self.model not in (None, "ngram", "[ngram]"):
            raise InputError("The method ngram has no draft model. Leave `model` out of speculative_config.")

    @property
    def lookup(self) -> tuple[int, int]:
        """The fewest and the most tokens of an n-gram. Either, given alone, sets both."""
        least, most = self.prompt_lookup_min, self.prompt_lookup_max
        return least or most or 5, most or least or 5


@dataclass(frozen=True, kw_only=True)
class SpeculationOptions(Options):
    title = "Speculative decoding"
    speculative_config: Mapping[str, Any] | str | None = option(
        None, 'A JSON object, such as {"method": "ngram"}. The other methods are eagle3 and dspark.', "none"
    )

    def __post_init__(self) -> None:
        self.parse()

    def parse(self) -> SpeculativeConfig | None:
        if (given := self._given()) is None:
            return None
        known = [field.name for field in dataclasses.fields(SpeculativeConfig)]
        if unknown := [name for name in given if name not in (*known, *_NOT_NEEDED)]:
            raise InputError(f"speculative_config has no setting {unknown[0]!r}. It takes {', '.join(known)}.")
        return SpeculativeConfig(**{name: given[name] for name in known if given.get(name) is not None})

    def log(self) -> None:
        for name in _NOT_NEEDED.keys() & (self._given() or {}):
            logger.info("%s is not needed. %s", name, _NOT_NEEDED[name])

    def _given(self) -> Mapping[str, Any] | None:
        try:
            given = json.loads(text) if isinstance(text := self.speculative_config, str) else text
        except (ValueError, RecursionError) as error:
            raise InputError(f"speculative_config is not valid JSON: {error}.") from error
        if not isinstance(given, Mapping | None):
            raise InputError('speculative_config must be an object, such as {"method": "ngram"}.')
        return given
