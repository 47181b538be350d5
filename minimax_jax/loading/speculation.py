"""From `speculative_config` to a proposer beside a model."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from convert import ModelConfig
from convert.config.generation import GenerationConfig
from convert.drafts.opening import Draft, inspect_draft
from convert.drafts.weights import ID_OFFSETS
from convert.io.files import StrPath
from minimax_jax.config.speculation import SpeculativeConfig
from minimax_jax.engine.speculation.dspark import DSpark
from minimax_jax.engine.speculation.eagle3 import Eagle3
from minimax_jax.engine.speculation.ngram import Ngram
from minimax_jax.engine.speculation.proposer import Proposer
from minimax_jax.errors import InputError
from minimax_jax.loading.dummy import RandomWeights
from minimax_jax.loading.weights import read_variables
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.sharding import ways
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import Blueprint, named_weights
from minimax_jax.runtime import format_bytes

_DRAFT_MODELS: dict[str, Any] = {"eagle3": Eagle3, "dspark": DSpark}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Speculation:
    """A method whose draft model, if it has one, fits the target. No weight has been downloaded or read."""

    config: SpeculativeConfig
    draft: Draft | None = None

    @property
    def settings(self) -> object:
        """All but where the draft lies, which may differ from host to host."""
        return replace(self.config, model="draft" if self.draft else None), self.draft and self.draft.config

    def described(self) -> "Speculation":
        return replace(self, draft=self.draft and self.draft.described())

    def describe(self, model: MiniMax) -> Proposer:
        length = self.config.num_speculative_tokens
        if self.draft is None:
            return Ngram(model.mesh, length or Ngram.default_length, *self.config.lookup)
        config, split = self.draft.config, self.draft.split(ways(model.mesh, "heads"))
        if length and config.max_length and length > config.max_length:
            raise InputError(f"num_speculative_tokens is {length}, but this draft gives at most {config.max_length}.")
        blueprint = Blueprint(split.config, split.tensors, model.mesh, model.dtype, model.kernels)
        proposer = _DRAFT_MODELS[self.config.method](blueprint, config, length or config.default_length)
        proposer.kv_cache_dtype = self.config.kv_cache_dtype
        return proposer

    def load(self, proposer: Proposer, model: MiniMax) -> None:
        if self.draft is None:
            return
        logger.info("Loading the %s draft, %s a device", self.config.method, format_bytes(bytes_per_device(proposer)))
        split, variables = self.draft.split(ways(model.mesh, "heads")), named_weights(proposer)
        if self.draft.download:
            self.draft.download()
            return read_variables(split, variables, model.mesh)
        if (offsets := variables.pop(ID_OFFSETS, None)) is not None:
            offsets.set_value(jnp.zeros_like(offsets.get_value(), device=offsets.get_value().sharding))
        read_variables(RandomWeights(split.config, split.tensors, GenerationConfig(), None), variables, model.mesh)


def prepare_speculation(
    config: SpeculativeConfig | None, path: StrPath, revision: str | None, target: ModelConfig, *, needs_weights: bool
) -> Speculation | None:
    """`path` and `revision` are the target's, in which a draft is looked for if `config` names none."""
    if config is None or config.method == "ngram":
        return Speculation(config) if config else None
    source = (config.model, config.revision) if config.model else (path, revision)
    speculation = Speculation(config, inspect_draft(config.method, *source, target, needs_weights=needs_weights))
    return speculation if needs_weights else speculation.described()
