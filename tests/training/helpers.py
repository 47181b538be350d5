import json

import numpy as np
from scipy.special import log_softmax

from convert import open_checkpoint
from convert.tuning import identify, save_tuned, with_new_adapter
from tests import numpy_model

QUICK = {"dtype": "float32", "tensor_parallel_size": 1}
QUICK_FLAGS = ["--dtype", "float32", "--tensor-parallel-size", 1]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_adapter(base, destination, rank=4):
    """One with random values in both factors, and those values."""
    checkpoint, random = with_new_adapter(open_checkpoint(base), base, rank, 0), np.random.RandomState(3)
    factors = {
        name: (random.randn(*spec.shape) * 0.3 / spec.shape[-1] ** 0.5).astype(np.float32)
        for name, spec in checkpoint.tensors.items()
        if "lora_" in name
    }
    save_tuned(checkpoint, identify(checkpoint), factors, {}, destination)
    return destination, factors


def merged(base, factors):
    """The config and the float64 weights of a Hugging Face folder, with an adapter added in."""
    config, weights = numpy_model.read(base)
    weights = dict(weights)
    for module in (name.removesuffix(".lora_a") for name in factors if name.endswith(".lora_a")):
        change = np.float64(factors[f"{module}.lora_b"]) @ np.float64(factors[f"{module}.lora_a"])
        for expert, part in enumerate(change if change.ndim == 3 else [change]):
            name = f"model.{module}.weight".replace(".experts.", f".experts.{expert}.")
            weights[name] = weights[name] + part
    return config, weights


def token_losses(model, tokens):
    """By the float64 equations, for each token but the first."""
    return -log_softmax(numpy_model.logits(*model, list(tokens)), -1)[np.arange(len(tokens) - 1), list(tokens[1:])]
