"""Decode step by step with the model and its cache sharded over several devices.

    JAX_NUM_CPU_DEVICES=3 python examples/sharded_decoding.py MODEL_FOLDER "The capital of France is"

On a machine with GPUs, leave the variable out.
"""

import functools
import sys

import jax
import numpy as np
from tokenizers import Tokenizer

import minimax_jax
from minimax_jax import Cache, MiniMax

NEW_TOKENS = 24

folder, prompt = sys.argv[1:]
model = minimax_jax.load(folder, tensor_parallel_size=jax.device_count())
tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
ids = tokenizer.encode(prompt, add_special_tokens=False).ids
print(f"Sharded over {model.mesh.size} devices", file=sys.stderr)


# Donating the cache lets each step update it in place.
@functools.partial(jax.jit, donate_argnames="cache")
def step(model: MiniMax, cache: Cache, logits: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array, Cache]:
    token = minimax_jax.sample(logits, key, temperature=0.0)
    logits, cache = minimax_jax.decode_step(model, cache, token)
    return token, logits, cache


cache = minimax_jax.init_cache(model, batch_size=1, max_length=len(ids) + NEW_TOKENS)
logits, cache = jax.jit(minimax_jax.prefill, donate_argnames="cache")(
    model, cache, np.array([ids]), np.array([len(ids)])
)

reply = []
for key in jax.random.split(jax.random.key(0), NEW_TOKENS):
    token, logits, cache = step(model, cache, logits, key)
    if token.item() in model.stop_token_ids:
        break
    reply.append(token.item())
print(f"{prompt!r} -> {tokenizer.decode(reply)!r}")
