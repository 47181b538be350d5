"""transformers as it is installed, with none of the mends that `verify` applies. It needs torch."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float32, Int

from benchmarks.cpu.runner import Peer, Prompts
from benchmarks.cpu.shapes import Shape
from minimax_jax.demo import SOURCE

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)


class Runner(Peer):
    def __init__(self, shape: Shape, folder: Path, dtype: str, experts: str) -> None:
        super().__init__()
        if shape.family == "demo":
            self.model = transformers.LlamaForCausalLM.from_pretrained(SOURCE, dtype=dtype)
            return
        model_class, config = _translate(shape)
        self.model = model_class.from_pretrained(folder, config=config, dtype=dtype, experts_implementation=experts)

    def start(self, prompts: Prompts) -> dict[str, Any]:
        state = {"input_ids": torch.tensor(prompts), "position_ids": torch.arange(prompts.shape[1])[None]}
        self.step(state)
        return state

    def step(self, state: dict[str, Any]) -> None:
        output = self.model(**state, use_cache=True, logits_to_keep=1)
        state["input_ids"], state["cache"] = output.logits.argmax(-1), output.cache
        state["position_ids"] = state["position_ids"][:, -1:] + 1

    def last_logits(self, prompt: Int[np.ndarray, " length"]) -> Float32[np.ndarray, " vocab"]:
        return self.model(torch.tensor(prompt)[None], logits_to_keep=1).logits[0, 0].float().numpy()


def _translate(shape: Shape) -> tuple[Any, Any]:
    text, config = dict(shape.text), shape.config
    if shape.family == "m2":
        return transformers.MiniMaxM2ForCausalLM, transformers.MiniMaxM2Config(**text)
    if shape.family == "m3":
        raw = shape.changed(partial_rotary_factor=config.rotary_dim / config.head_dim).raw
        return transformers.MiniMaxM3SparseForConditionalGeneration, transformers.MiniMaxM3VLConfig(**raw)
    text["layer_types"] = ["full_attention" if mixer == "softmax" else "linear_attention" for mixer in config.mixers]
    text |= {f"{part}_alpha_factor": config.mlp_residual.alpha for part in ("full_attn", "linear_attn", "mlp")}
    return transformers.MiniMaxForCausalLM, transformers.MiniMaxConfig(**text)
