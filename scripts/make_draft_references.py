"""Writes tests/data/drafts.npz: the logits of the tests' tiny drafts, by other people's implementations.

Those pin an older transformers, so run it from the repository's root in an environment of its own, which has torch,
speculators 0.9.0 and nemo-automodel 0.7.0: python -m scripts.make_draft_references
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nemo_automodel.components.speculative.dspark.draft_minimax_m3 import MiniMaxM3DSparkModel
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from transformers import LlamaConfig, PretrainedConfig

from tests import numpy_model, tiny, tiny_drafts
from tests.tiny_drafts import ANCHORS, DRAFTS, LENGTH

Weights = dict[str, Any]


def eagle3(name: str, target: Weights, tokens: list[int], aux: Any) -> Any:
    """Its `forward` feeds given tokens to the later passes, so it is run again with each token that it has drafted."""
    raw, weights = DRAFTS[name], tiny_drafts.make_tensors(name)
    layer = {key: value for key, value in raw.get("transformer_layer_config", raw).items() if key != "model_type"}
    variants = {
        key: raw.get(key, False) for key in ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
    }
    llama = LlamaConfig(**layer, attn_implementation="eager")
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=llama, draft_vocab_size=len(weights["lm_head.weight"]), **variants
    )
    model, offsets = Eagle3DraftModel(config), weights.get("d2t", np.zeros(288, int))
    weights = {key.replace("midlayer", "layers.0"): value for key, value in weights.items()}
    _load(model, {"embed_tokens.weight": target["model.embed_tokens.weight"]} | weights)

    seen, logits, row = list[Any](), [], len(tokens) - 2
    model.lm_head.register_forward_hook(lambda module, inputs, output: seen.append(output[0, row]))
    for passes in range(1, LENGTH + 1):
        ids = torch.tensor([tokens[1:]])
        model(torch.nn.functional.pad(aux, (0, 0, 0, passes - 1))[None], ids, torch.zeros_like(ids), ttt_steps=passes)
        logits.append(seen[-1])
        tokens = [*tokens, int(best := seen[-1].argmax()) + offsets[best]]
    return torch.stack(logits)


def dspark(name: str, target: Weights, tokens: list[int], aux: Any) -> Any:
    text, weights = DRAFTS[name]["text_config"], {}
    for key, value in (released := tiny_drafts.make_tensors(name)).items():
        if (scales := released.get(f"{key}_scale_inv")) is not None:
            value = value.astype(np.float32) * 2.0 ** (scales.repeat(32, axis=1) - 127.0)
        weights[key.split("dspark.")[1].replace("decoder_layer.", "").replace("final_norm", "norm")] = value
    config = PretrainedConfig(attn_implementation="sdpa")
    renamed = {key.removeprefix("dspark_"): value for key, value in text.items()}
    vars(config).update(renamed, intermediate_size=renamed["ffn_hidden_size"], mask_token_id=renamed["noise_token_id"])
    vars(config).update(num_anchors=1, markov_head_type="vanilla", enable_confidence_head=False)
    model, size = MiniMaxM3DSparkModel(config), config.block_size
    _load(
        model,
        weights
        | {"embed_tokens.weight": target["model.embed_tokens.weight"], "lm_head.weight": target["lm_head.weight"]},
    )

    positions, block = torch.arange(len(aux) + size), torch.tensor([[tokens[-1], *[config.mask_token_id] * (size - 1)]])
    hidden = model._forward_backbone(
        position_ids=positions[None],
        attention_mask=positions[-size:, None] - positions < text["sliding_window"],
        noise_embedding=model.embed_tokens(block),
        target_hidden_states=aux[None],
    )
    return model.sample_draft_tokens(model.compute_logits(hidden), first_prev_token_ids=block[:, 0])[1][0, :LENGTH]


def _load(model: Any, weights: Weights) -> None:
    for key, parameter in model.eval().named_parameters():
        if not key.startswith("verifier_"):
            parameter.copy_(torch.tensor(weights[key].astype(np.float32)).reshape(parameter.shape))


@torch.no_grad()
def main() -> None:
    found = {}
    for name, target in tiny_drafts.TARGETS.items():
        with tempfile.TemporaryDirectory() as folder:
            config, weights = numpy_model.read(tiny.write_checkpoint(Path(folder), target))
        tokens = list(tiny_drafts.PROMPT)
        while len(tokens) <= ANCHORS[-1]:
            tokens.append(int(numpy_model.logits(config, weights, tokens, residuals := [])[-1, :260].argmax()))
        aux = torch.tensor(np.concatenate([residuals[each] for each in tiny_drafts.AUX_LAYERS[name]], axis=1)).float()
        draft = dspark if name == "dspark" else eagle3
        found[name] = np.stack([draft(name, weights, tokens[: anchor + 1], aux[:anchor]) for anchor in ANCHORS])
        found[f"{name} tokens"] = np.array(tokens)
    np.savez(tiny.DATA / "drafts.npz", **found)


if __name__ == "__main__":
    main()
