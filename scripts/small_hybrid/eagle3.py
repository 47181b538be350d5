"""Trains an EAGLE-3 draft for the small hybrid, and measures it through the engine.

Random drafts are never accepted, so they would hide an engine that fed them the wrong token or the wrong position. This
one is trained by equations of its own, over whole sequences, and is of use only if the engine means the same by them.

Run it from the repository's root: python -m scripts.small_hybrid.eagle3 FOLDER
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from jaxtyping import Array, Float32, Int

import minimax_jax
from convert.io.staging import staged
from minimax_jax import LLM, SamplingParams
from minimax_jax.demo import SMALL_HYBRID
from minimax_jax.model.batch import Batch
from minimax_jax.model.stack import MiniMax, forward_with_aux, unembed
from scripts.small_hybrid import text, training

HIDDEN, VOCAB, HEADS, DIM, WIDTH, THETA = 96, 264, 4, 24, 256, 10000.0
AUX_LAYERS, PASSES = (2, training.LAYERS // 2, training.LAYERS - 3), 3
STEPS, SEQUENCES, ROWS, LENGTH = 1200, 1024, 8, 128
CONFIG = {
    "architectures": ["LlamaForCausalLMEagle3"],
    **{"model_type": "llama", "hidden_size": HIDDEN, "vocab_size": VOCAB, "num_hidden_layers": 1},
    **{"num_attention_heads": HEADS, "head_dim": DIM, "intermediate_size": WIDTH, "rope_theta": THETA},
}
_MATRICES = {
    **{f"midlayer.self_attn.{part}_proj": (HEADS * DIM, 2 * HIDDEN) for part in "qkv"},
    **{"midlayer.self_attn.o_proj": (HIDDEN, HEADS * DIM), "midlayer.mlp.down_proj": (HIDDEN, WIDTH)},
    **{"midlayer.mlp.gate_proj": (WIDTH, HIDDEN), "midlayer.mlp.up_proj": (WIDTH, HIDDEN)},
    **{"fc": (HIDDEN, len(AUX_LAYERS) * HIDDEN), "lm_head": (VOCAB, HIDDEN)},
}
_NORMS = ("norm", "midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm")

Weights = dict[str, Array]


def loss(
    weights: Weights,
    embedded: Float32[Array, "length hidden"],
    aux: Float32[Array, "length layers*hidden"],
    best: Int[Array, " length"],
) -> Float32[Array, ""]:
    """`best` is the target's choice after each token. A later pass sees the first pass's keys, and its own row's."""

    def linear(name: str, x: Array) -> Array:
        return x @ weights[name if name in weights else f"midlayer.{name}"].T

    def norm(name: str, x: Array) -> Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[name]

    def rotate(x: Array, positions: Array) -> Array:
        angles = positions[:, None, None] * THETA ** (-jnp.arange(0, DIM, 2) / DIM)
        (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    rows = jnp.arange(len(aux) - PASSES)
    g, keys, values, total = linear("fc", aux[rows]), [], [], jnp.float32(0)
    for ahead in range(PASSES):
        pair = jnp.concatenate([norm(_NORMS[1], embedded[rows + ahead + 1]), norm(_NORMS[2], g)], axis=1)
        q, k, v = (linear(f"self_attn.{part}_proj", pair).reshape(-1, HEADS, DIM) for part in "qkv")
        q = rotate(q, rows + ahead) / DIM**0.5
        keys.append(rotate(k, rows + ahead))
        values.append(v)
        past = jnp.where(rows <= rows[:, None, None], jnp.einsum("qhd,khd->qhk", q, keys[0]), -jnp.inf)
        chances = jax.nn.softmax(jnp.concatenate([past, *((q * k).sum(-1, keepdims=True) for k in keys[1:])], axis=-1))
        out = jnp.einsum("qhk,khd->qhd", chances[..., : len(rows)], values[0])
        out += sum(chances[..., len(rows) + index, None] * v for index, v in enumerate(values[1:]))
        g += linear("self_attn.o_proj", out.reshape(len(rows), -1))
        h = norm(_NORMS[3], g)
        g += linear("mlp.down_proj", jax.nn.silu(linear("mlp.gate_proj", h)) * linear("mlp.up_proj", h))
        logits = linear("lm_head", norm("norm", g))
        total += optax.softmax_cross_entropy_with_integer_labels(logits, best[rows + ahead + 1]).mean()
    return total / PASSES


@jax.jit
def _watch(model: MiniMax, tokens: Int[Array, "rows length"]) -> tuple[Array, ...]:
    hidden, _, found = forward_with_aux(model, Batch.whole(tokens), None, AUX_LAYERS)
    aux = found.hidden_states
    assert aux is not None
    best = unembed(model, hidden).argmax(-1).reshape(tokens.shape)
    return model.embed_tokens.weight[...][tokens], aux.reshape(*tokens.shape, -1), best


def train(destination: Path, steps: int = STEPS, sequences: int = SEQUENCES) -> None:
    with staged(destination.absolute()) as folder:
        model, chance = minimax_jax.load(SMALL_HYBRID, dtype="float32", tensor_parallel_size=1), random.Random("draft")
        encode = LLM(SMALL_HYBRID, max_num_seqs=1, max_model_len=128, tensor_parallel_size=1).get_tokenizer().encode
        tokens = np.array([encode(text.spell([_turn(chance) for _ in range(8)]))[:LENGTH] for _ in range(sequences)])
        watched = [_watch(model, part) for part in np.split(tokens, sequences // ROWS)]
        data, rng = [np.concatenate(each) for each in zip(*watched, strict=True)], np.random.default_rng(0)

        weights: Any = {name: np.float32(rng.normal(0, shape[1] ** -0.5, shape)) for name, shape in _MATRICES.items()}
        weights |= {name: np.ones(HIDDEN, np.float32) for name in _NORMS}
        optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 6e-3, steps // 20, steps))

        @jax.jit
        def step(weights: Weights, state: Any, batch: list[Array]) -> tuple[Any, Any]:
            gradient = jax.grad(lambda weights: jax.vmap(loss, (None, 0, 0, 0))(weights, *batch).mean())(weights)
            updates, state = optimizer.update(gradient, state, weights)
            return optax.apply_updates(weights, updates), state

        state = optimizer.init(weights)
        for rows in rng.integers(sequences, size=(steps, ROWS)):
            weights, state = step(weights, state, [each[rows] for each in data])
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG))
        named = {f"{name}.weight": np.asarray(value) for name, value in weights.items()}
        safetensors.numpy.save_file(named, folder / "model.safetensors")


def _turn(chance: random.Random) -> text.Turn:
    return chance.choice([text.story, text.question])(chance)


def tokens_a_step(llm: LLM, count: int = 40) -> float:
    """Over greedy replies to one request at a time. Steps that verify nothing count too."""
    chance, before, decoded = random.Random("scoring"), llm.spec_decoding_stats, 0
    for _ in range(count):
        asked = [{"role": "user", "content": _turn(chance)[0]}]
        decoded += len(llm.chat(asked, SamplingParams(temperature=0, max_tokens=200))[0].outputs[0].token_ids) - 1
    assert before
    assert llm.spec_decoding_stats
    return decoded / (decoded - llm.spec_decoding_stats.since(before).num_accepted_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the draft's, which is trained unless it exists")
    if not (folder := parser.parse_args().folder).exists():
        train(folder)
    drafting = {"method": "eagle3", "model": folder}
    llm = LLM(SMALL_HYBRID, max_model_len=1024, max_num_seqs=1, tensor_parallel_size=1, speculative_config=drafting)
    print(f"{tokens_a_step(llm):.2f} tokens a step. {llm.spec_decoding_stats}")


if __name__ == "__main__":
    main()
