"""Generate for a batch of prompts with one jitted program.

python examples/jitted_generation.py MODEL_FOLDER "The capital of France is" "Once upon a time"
"""

import sys

import jax
import numpy as np
from tokenizers import Tokenizer

import minimax_jax

folder, *prompts = sys.argv[1:]
model = minimax_jax.load(folder)
tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")

encoded = [tokenizer.encode(prompt, add_special_tokens=False).ids for prompt in prompts]
lengths = np.array([len(ids) for ids in encoded])
tokens = np.array([ids + [0] * (lengths.max() - len(ids)) for ids in encoded])


# The model is an argument: closing over it would compile its weights into the program as constants.
@jax.jit
def complete(
    model: minimax_jax.MiniMax, tokens: jax.Array, lengths: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return minimax_jax.generate(model, tokens, lengths, key, max_new_tokens=24, temperature=0.0)


new_tokens, new_lengths = complete(model, tokens, lengths, jax.random.key(0))
for prompt, row, length in zip(prompts, new_tokens.tolist(), new_lengths.tolist(), strict=True):
    print(f"{prompt!r} -> {tokenizer.decode(row[:length])!r}")
