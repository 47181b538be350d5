"""How well it has learned, on chats that were drawn apart from those it was trained on."""

import random
from pathlib import Path

from minimax_jax import LLM, SamplingParams
from scripts.small_hybrid import text


def open_model(folder: Path) -> LLM:
    return LLM(folder, max_model_len=1024, max_num_seqs=16, max_num_batched_tokens=512, tensor_parallel_size=1)


def held_out_loss(llm: LLM, count: int) -> float:
    """In nats a token."""
    results = llm.generate(text.sample(text.chat, count, "scoring"), SamplingParams(max_tokens=1, prompt_logprobs=0))
    pairs = [pair for each in results for pair in zip(each.prompt_token_ids, each.prompt_logprobs or (), strict=True)]
    logprobs = [found[token].logprob for token, found in pairs if found]
    return -sum(logprobs) / len(logprobs)


def recall_accuracy(llm: LLM, count: int, facts: int, distracted: bool) -> float:
    """The share of first questions whose greedy answer is right in every character."""
    chance = random.Random("scoring")
    tests = [text.recall(chance, facts, distracted) for _ in range(count)]

    def messages(test: text.Recall) -> list[dict[str, str]]:
        said = [*(part for turn in test.opening for part in turn), test.questions[0][0]]
        return [{"role": ("user", "assistant")[index % 2], "content": part} for index, part in enumerate(said)]

    results = llm.chat(list(map(messages, tests)), SamplingParams(temperature=0, max_tokens=12))
    return sum(each.outputs[0].text == test.questions[0][1] for each, test in zip(results, tests, strict=True)) / count
