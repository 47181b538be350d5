"""The study's small models, their tokens, and the ways of decoding with them."""

import itertools
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.demo import SMALL_HYBRID
from minimax_jax.loading.prepare import PreparedModel, prepare
from minimax_jax.verify.trace import Feeder, Tokens, Trace, run_whole
from minimax_jax.verify.variants import load_alone
from scripts.small_hybrid import text

transformers.logging.disable_progress_bar()

VOCABULARY = 256


def write_hybrid(folder: Path, dtype: str) -> Path:
    """One period of Text-01's layers with one expert, as transformers initialises it.

    Whole heads rotate and their count is a power of two, so transformers needs no mending to run it.
    """
    config = transformers.MiniMaxConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=8,
        layer_types=["linear_attention"] * 7 + ["full_attention"],
        num_attention_heads=8,
        num_key_value_heads=1,
        head_dim=16,
        num_local_experts=1,
        num_experts_per_tok=1,
    )
    torch.manual_seed(0)
    model = transformers.MiniMaxForCausalLM(config)
    # Only the weights: the decay buffers that it saves stay float32, for the loader to treat as it will.
    for weight in model.parameters():
        weight.data = weight.data.to(getattr(torch, dtype))
    model.save_pretrained(folder)
    return folder


def random_tokens(count: int) -> Tokens:
    return np.random.RandomState(0).randint(VOCABULARY, size=count, dtype=np.int32)


def chat_tokens(count: int) -> Tokens:
    """Held-out chats of the small hybrid's, end to end."""
    chats = "".join(text.sample(text.chat, count // 10, "scoring"))
    return np.array(Tokenizer.from_file(str(SMALL_HYBRID / "tokenizer.json")).encode(chats).ids[:count], np.int32)


def exact(folder: Path, tokens: Tokens) -> Trace:
    model, _ = load_alone(_prepare(folder, "float32", "auto", len(tokens)))
    return run_whole(model, tokens, np.arange(len(tokens)))


def decode(folder: Path, tokens: Tokens, dtype: str = "bfloat16", kv_cache_dtype: str = "auto") -> Trace:
    feeder = Feeder(*load_alone(_prepare(folder, dtype, kv_cache_dtype, len(tokens))), tokens, np.arange(len(tokens)))
    return feeder.run(decode=True)


def decode_in_transformers(folder: Path, tokens: Tokens, dtype: str = "bfloat16", stride: int = 250) -> Trace:
    """Unmended, and loaded as its users load it.

    Once it has a cache, its lightning layers take their decoding step for each token of a call, however many there are.
    So after the first token a call takes `stride` of them, which is the same recurrence, only sooner.
    """
    model = transformers.MiniMaxForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    return decode_with(model, tokens, stride)


def decode_with(model: transformers.PreTrainedModel, tokens: Tokens, stride: int = 250) -> Trace:
    ids, cache, parts = torch.tensor(tokens, dtype=torch.long), None, []
    with torch.inference_mode():
        for start, end in itertools.pairwise([0, *range(1, len(ids), stride), len(ids)]):
            # Left to itself, it counts the past in layer 0's keys, of which a lightning layer has none.
            positions = torch.arange(start, end)
            masks = {"full_attention": (torch.arange(end) <= positions[:, None])[None, None], "linear_attention": None}
            output = model.model(ids[None, start:end], masks, positions[None], cache=cache, use_cache=True)
            cache = output.cache
            parts.append(output.last_hidden_state[0])
        hidden = torch.cat(parts)
        logits = model.lm_head(hidden).float().numpy()
    return Trace(logits, hidden.float().numpy(), layers=hidden.float().numpy()[:, None])


def _prepare(folder: Path, dtype: str, kv_cache_dtype: str, tokens: int) -> PreparedModel:
    options = LoadOptions(dtype=dtype, kernels="xla", tensor_parallel_size=1)
    return prepare(folder, options, Limits(kv_cache_dtype=kv_cache_dtype, max_model_len=tokens, max_num_seqs=1))
