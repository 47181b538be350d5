"""Writes the logits in tests/data with transformers in float32. Needs torch.

Run it from the repository's root: python -m scripts.make_references
"""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from minimax_jax.verify import transformers_model
from tests import tiny, tiny_m3

MARGIN = 1e-4
"""How far every choice of blocks or experts in an M3 reference is from a tie, so that rounding cannot change it."""


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: tiny.write_checkpoint(Path(scratch, name), name) for name in tiny.MODELS}
        folders["format-1"] = tiny.write_checkpoint(Path(scratch, "format-1"), "hybrid", **tiny.FORMAT_1)
        tokens = {name: _clear_of_ties(folders[name]) if name in tiny_m3.MODELS else _tokens(1) for name in folders}
        logits = {name: transformers_model.logits(folders[name], tokens[name]) for name in folders}
    np.testing.assert_array_equal(logits.pop("hybrid-hf"), logits["hybrid"])
    for name, values in logits.items():
        np.savez_compressed(tiny.DATA / f"{name}.npz", tokens=tokens[name], logits=values)


def _tokens(seed: int) -> np.ndarray:
    return np.random.RandomState(seed).randint(0, 256, 150).astype(np.int32)


def _clear_of_ties(folder: Path) -> np.ndarray:
    return next(tokens for tokens in map(_tokens, range(1, 100)) if _narrowest_choice(folder, tokens) > MARGIN)


def _narrowest_choice(folder: Path, tokens: np.ndarray) -> float:
    """The least gap between the last score that a top-k takes and the first that it leaves."""
    gaps = []

    def top_k(scores: torch.Tensor, k: int, dim: int, sorted: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        values, indices = scores.sort(dim=dim, descending=True)
        # While there are fewer than k blocks, both scores are minus infinity and nothing is left out.
        gaps.append((values[..., k - 1] - values[..., k]).nan_to_num(nan=torch.inf).min().item())
        return values[..., :k], indices[..., :k]

    # The router calls the function, and the indexer the method.
    with mock.patch.object(torch, "topk", top_k), mock.patch.object(torch.Tensor, "topk", top_k):
        transformers_model.logits(folder, tokens)
    return min(gaps)


if __name__ == "__main__":
    main()
