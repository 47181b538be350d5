"""The MiniMax language models in JAX. The names below are the public interface; the modules behind them are not."""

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
