"""The MiniMax language models in JAX. The names below are the public interface; the modules behind them are not."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from convert import CheckpointError
    from minimax_jax.config.sampling import SamplingParams, StructuredOutputsParams
    from minimax_jax.engine.sampler import sample
    from minimax_jax.errors import InputError
    from minimax_jax.functional import Cache, decode_step, generate, init_cache, prefill
    from minimax_jax.llm import LLM
    from minimax_jax.loading.fresh import add_lora, init
    from minimax_jax.loading.prepare import load
    from minimax_jax.loading.saving import save
    from minimax_jax.model.stack import MiniMax, intermediates
    from minimax_jax.multimodal.embedding import embed_media
    from minimax_jax.outputs import CompletionOutput, Logprob, RequestOutput
    from minimax_jax.training.objective import loss, token_logprobs
    from minimax_jax.training.run import FinetuneResult, TrainingStep, finetune

__all__ = [
    "LLM",
    "Cache",
    "CheckpointError",
    "CompletionOutput",
    "FinetuneResult",
    "InputError",
    "Logprob",
    "MiniMax",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TrainingStep",
    "add_lora",
    "decode_step",
    "embed_media",
    "finetune",
    "generate",
    "init",
    "init_cache",
    "intermediates",
    "load",
    "loss",
    "prefill",
    "sample",
    "save",
    "token_logprobs",
]

_MODULES = {
    "convert": ("CheckpointError",),
    "minimax_jax.config.sampling": ("SamplingParams", "StructuredOutputsParams"),
    "minimax_jax.engine.sampler": ("sample",),
    "minimax_jax.errors": ("InputError",),
    "minimax_jax.functional": ("Cache", "decode_step", "generate", "init_cache", "prefill"),
    "minimax_jax.llm": ("LLM",),
    "minimax_jax.loading.fresh": ("add_lora", "init"),
    "minimax_jax.loading.prepare": ("load",),
    "minimax_jax.loading.saving": ("save",),
    "minimax_jax.model.stack": ("MiniMax", "intermediates"),
    "minimax_jax.multimodal.embedding": ("embed_media",),
    "minimax_jax.outputs": ("CompletionOutput", "Logprob", "RequestOutput"),
    "minimax_jax.training.objective": ("loss", "token_logprobs"),
    "minimax_jax.training.run": ("FinetuneResult", "TrainingStep", "finetune"),
}


def __getattr__(name: str) -> Any:
    """Each is imported when it is first used, so that a command starts with only what it needs."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
