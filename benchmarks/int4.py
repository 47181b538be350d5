"""What `convert --quantize int4` does to the demo model's predictions, with its search and with plain rounding."""

import argparse
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import minimax_jax
from convert import convert_checkpoint, open_checkpoint
from convert.quantizing import int4
from convert.restate import restate_llama
from minimax_jax.demo import SOURCE
from minimax_jax.tokenizer import Tokenizer

ROWS, LENGTH = 4, 480


def log_probabilities(folder: Path, tokens: np.ndarray) -> np.ndarray:
    model = minimax_jax.load(folder, dtype="float32", tensor_parallel_size=1)
    predict = jax.jit(lambda model, row: jax.nn.log_softmax(model(row[None])[0]))
    return np.concatenate([predict(model, row) for row in tokens])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.int4", description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    text = parser.parse_args().text.read_text()
    with tempfile.TemporaryDirectory() as scratch:
        source = restate_llama(SOURCE, Path(scratch, "source"))
        tokenizer = Tokenizer.find(source)
        assert tokenizer is not None
        tokens = np.reshape(tokenizer.pretrained.encode(" ".join(text.split()))[: ROWS * LENGTH], (ROWS, LENGTH))
        exact = log_probabilities(source, tokens)
        weights = sum(
            np.prod(spec.shape) for name, spec in open_checkpoint(source).tensors.items() if "experts" in name
        )
        print("| | Mean KL | Same first choice | Million weights a second |\n|---|--:|--:|--:|")
        for name, steps in {"Plain rounding": int4.STEPS[:1], "The search": int4.STEPS}.items():
            with mock.patch.object(int4, "STEPS", steps):
                start = time.perf_counter()
                folder = convert_checkpoint(source, Path(scratch, name), quantize="int4")
                rate = weights / (time.perf_counter() - start) / 1e6
            found = log_probabilities(folder, tokens)
            kl, same = (np.exp(exact) * (exact - found)).sum(1).mean(), (exact.argmax(1) == found.argmax(1)).mean()
            print(f"| {name} | {kl:.3f} | {same:.1%} | {rate:.0f} |", flush=True)


if __name__ == "__main__":
    main()
