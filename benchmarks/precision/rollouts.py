"""How far a sampler's log-probabilities lie from a trainer's, on the same tokens."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.special import log_softmax

import minimax_jax
from benchmarks.precision import runs
from minimax_jax import LLM, SamplingParams
from minimax_jax.verify.transformers_model import load_model

ROLLOUTS, PROMPT, REPLY = 8, 1, 512

Logprobs = Float[np.ndarray, "rollouts reply"]


def gaps(folder: Path) -> Iterator[tuple[str, ...]]:
    for dtype in ("float32", "bfloat16"):
        model = minimax_jax.load(folder, dtype=dtype, tensor_parallel_size=1)
        llm = LLM(model, max_model_len=PROMPT + REPLY, max_num_seqs=ROLLOUTS, enable_return_routed_experts=True)
        params = SamplingParams(n=ROLLOUTS, max_tokens=REPLY, ignore_eos=True, logprobs=0, seed=0)
        replies = llm.generate({"prompt_token_ids": (prompt := [ord("A")] * PROMPT)}, params)[0].outputs
        tokens = np.array([prompt + each.token_ids for each in replies])
        sampled = np.array([[next(iter(found.values())).logprob for found in each.logprobs] for each in replies])
        experts = np.stack([each.routed_experts for each in replies])
        for name, replayed in {dtype: None, f"{dtype}, experts replayed": experts}.items():
            trained = minimax_jax.token_logprobs(model, tokens, routed_experts=replayed)
            yield _row(f"minimax-jax, {name}", sampled, np.asarray(trained))
    for dtype in ("float32", "bfloat16"):
        yield _row(f"transformers, {dtype}", *_in_transformers(folder, tokens, dtype))


def _in_transformers(folder: Path, tokens: Int[np.ndarray, "rollouts length"], dtype: str) -> tuple[Logprobs, Logprobs]:
    """It decodes our tokens with its cache, and then takes them whole.

    It is mended to read this config, and then cast as its loader would, which leaves the RoPE frequencies alone.
    """
    frequencies = (model := load_model(folder)).model.rotary_emb.inv_freq
    model.to(getattr(torch, dtype)).model.rotary_emb.inv_freq = frequencies
    model.set_attn_implementation("sdpa")
    with torch.inference_mode():
        whole = model(torch.tensor(tokens), use_cache=False).logits.float().numpy()
    decoded = np.stack([runs.decode_with(model, row).logits for row in tokens])
    first, second = (
        np.take_along_axis(log_softmax(each[:, :-1], -1), tokens[:, 1:, None], -1) for each in (decoded, whole)
    )
    return first[..., 0], second[..., 0]


def _row(name: str, sampled: Logprobs, trained: Logprobs) -> tuple[str, ...]:
    gap, correlation = np.abs(sampled - trained), np.corrcoef(np.exp(sampled).ravel(), np.exp(trained).ravel())[0, 1]
    return name, f"{gap.mean():.2g}", f"{gap.max():.2g}", f"{correlation:.5f}"
