"""Reinforcement learning with CISPO, the objective of MiniMax-M1, on the small hybrid that comes in the package.

It answers "What is 3+4?", but seldom the bare "3+4?". A program checks each reply. A fifth of the sums are held out.

python examples/rl.py [STEPS] [OUTPUT]
"""

import random
import sys
from importlib.resources import files

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Float

import minimax_jax
from minimax_jax import LLM, MiniMax, RequestOutput, SamplingParams

STEPS = int(sys.argv[1]) if sys.argv[1:] else 60
PROMPTS, SAMPLES, UPDATES, LENGTH, MAX_TOKENS = 8, 8, 2, 20, 12
MOST_WEIGHT = 2.0

model = minimax_jax.load(str(files("minimax_jax") / "demo" / "small_hybrid"), dtype="float32", tensor_parallel_size=1)
llm = LLM(model, max_model_len=128, enable_return_routed_experts=True, seed=0)
optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-4)), wrt=nnx.Param)


def roll_out(sums: list[tuple[int, int]], samples: int) -> tuple[list[RequestOutput], Float[np.ndarray, "sums n"]]:
    """Replies to each sum, and their rewards: half for the right form, and the rest for the right answer too."""
    chats = [[{"role": "user", "content": f"{a}+{b}?"}] for a, b in sums]
    results = llm.chat(chats, SamplingParams(n=samples, max_tokens=MAX_TOKENS, logprobs=0), use_tqdm=False)
    rewards = [
        [each.text.startswith(f"{a}+{b} is ") + (each.text == f"{a}+{b} is {a + b}.") for each in result.outputs]
        for (a, b), result in zip(sums, results, strict=True)
    ]
    return results, np.float32(rewards) / 2


def as_batch(results: list[RequestOutput], rewards: Float[np.ndarray, "sums n"]) -> list[np.ndarray]:
    """Rows padded on the right. A reply's advantage is its reward among those of the same prompt."""
    rollouts = [(result.prompt_token_ids, each) for result in results for each in result.outputs]
    tokens = np.zeros((len(rollouts), LENGTH), np.int32)
    sampled, in_reply = np.zeros((2, len(rollouts), LENGTH - 1), np.float32)
    experts = np.full((*sampled.shape, *rollouts[0][1].routed_experts.shape[1:]), -1)
    for row, (prompt, reply) in enumerate(rollouts):
        end = len(prompt) + len(reply.token_ids)
        tokens[row, :end], experts[row, : end - 1] = prompt + reply.token_ids, reply.routed_experts
        own = slice(len(prompt) - 1, end - 1)
        sampled[row, own] = [each[token].logprob for token, each in zip(reply.token_ids, reply.logprobs, strict=True)]
        in_reply[row, own] = 1
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
    return [tokens, experts, sampled, in_reply, advantages.reshape(-1, 1)]


def cispo(model: MiniMax, batch: list[jax.Array]) -> Float[jax.Array, ""]:
    """PPO drops the tokens whose ratio it clips. This clips only their weight, so each keeps its gradient."""
    tokens, experts, sampled, in_reply, advantages = batch
    logprobs = minimax_jax.token_logprobs(model, tokens, routed_experts=experts, recompute=False)
    weights = jax.lax.stop_gradient(jnp.minimum(jnp.exp(logprobs - sampled), MOST_WEIGHT))
    return -(in_reply * weights * advantages * logprobs).sum() / in_reply.sum()


@nnx.jit
def update(model: MiniMax, optimizer: nnx.Optimizer, batch: list[jax.Array]) -> None:
    optimizer.update(model, nnx.grad(cispo)(model, batch))


chance = random.Random(0)
sums = chance.sample([(a, b) for a in range(10) for b in range(10)], 100)
held_out, training = sums[:20], sums[20:]
for step in range(STEPS + 1):
    if step % 10 == 0 or step == STEPS:
        rewards = roll_out(held_out, 16)[1]
        print(f"Step {step}: held-out reward {rewards.mean():.2f}, {(rewards == 1).mean():.0%} right", flush=True)
    if step < STEPS:
        batch = as_batch(*roll_out(chance.sample(training, PROMPTS), SAMPLES))
        for part in range(UPDATES):
            update(model, optimizer, [np.split(column, UPDATES)[part] for column in batch])
        llm.update_weights(model)

if sys.argv[2:]:
    print(minimax_jax.save(model, sys.argv[2]))
