"""The MiniMax language models in JAX. The names below are the public interface; the modules behind them are not."""

from convert import CheckpointError
from minimax_jax.errors import InputError
from minimax_jax.functional import Cache, decode_step, generate, init_cache, prefill
from minimax_jax.llm import LLM
from minimax_jax.loading import load
from minimax_jax.model.stack import MiniMax
from minimax_jax.outputs import CompletionOutput, Logprob, RequestOutput
from minimax_jax.params import SamplingParams
from minimax_jax.sampling import sample

__all__ = [
    "LLM",
    "Cache",
    "CheckpointError",
    "CompletionOutput",
    "InputError",
    "Logprob",
    "MiniMax",
    "RequestOutput",
    "SamplingParams",
    "decode_step",
    "generate",
    "init_cache",
    "load",
    "prefill",
    "sample",
]
