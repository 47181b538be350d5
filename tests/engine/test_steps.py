"""One pass a step: prompts and decoding sequences share a batch, and completions share a prefill."""

import numpy as np
import pytest

from benchmarks import host_work
from minimax_jax import SamplingParams
from tests import numpy_model
from tests.support import assert_nothing_is_held, greedy, random_prompts, small_llm


def watch(llm, monkeypatch):
    """A list that gains the lengths of each step's chunks."""
    runner, steps = llm._engine.runner, []
    real = runner.forward

    def forward(chunks, decode):
        steps.append([chunk.length for chunk in chunks])
        real(chunks, decode=decode)

    monkeypatch.setattr(runner, "forward", forward)
    return steps


@pytest.mark.parametrize("name", ["hybrid", "m3"])
def test_a_mixed_batch_gives_each_request_the_logits_of_the_float64_equations(checkpoint, name, monkeypatch):
    llm, model = small_llm(checkpoint(name)), numpy_model.read(checkpoint(name))
    prompts, steps = [each["prompt_token_ids"] for each in random_prompts([9, 150, 12, 70])], watch(llm, monkeypatch)
    logits = [[] for _ in prompts]
    llm._engine.finish(list(map(llm._requests.scored, prompts, [1, 40, 1, 7], logits)))
    assert [1, 1, 40, 7] in steps
    assert len(steps) == 12
    for prompt, found in zip(prompts, logits, strict=True):
        np.testing.assert_allclose(found, numpy_model.logits(*model, prompt), atol=2e-4)


@pytest.mark.parametrize("length", [1, 129, 200])
def test_completions_share_one_prefill_and_each_gets_its_own_logprobs(llm, length, monkeypatch):
    (prompt,), steps = random_prompts([length], seed=length), watch(llm, monkeypatch)
    (result,) = llm.generate(prompt, SamplingParams(n=4, seed=0, max_tokens=3, ignore_eos=True, logprobs=0))
    assert sum(map(sum, steps)) == length - 1 + 4 * 3
    assert len({tuple(output.token_ids) for output in result.outputs}) == 4
    for output in result.outputs:
        logits = np.float64(llm.logits(prompt["prompt_token_ids"] + output.token_ids)[-4:-1])
        expected = logits[range(3), output.token_ids] - np.log(np.exp(logits).sum(1))
        assert output.cumulative_logprob == pytest.approx(expected.sum(), abs=1e-3)


def test_more_completions_than_slots_with_an_fp8_cache(checkpoint):
    llm, (prompt,) = small_llm(checkpoint("m3"), kv_cache_dtype="fp8"), random_prompts([140])
    (alone,) = llm.generate(prompt, greedy(4, logprobs=0))[0].outputs
    llm.reset_prefix_cache()
    for output in llm.generate(prompt, greedy(4, n=6, logprobs=0))[0].outputs:
        assert output.token_ids == alone.token_ids
        assert output.cumulative_logprob == pytest.approx(alone.cumulative_logprob, abs=0.02)
    assert_nothing_is_held(llm._engine.schedulers[0].allocator)


def test_a_decode_step_sends_no_page_table(monkeypatch):
    monkeypatch.setitem(host_work._NARROW, "num_hidden_layers", 1)
    sent = [each.sent for each in host_work.measure(1, context=16384, steps=130)]
    assert max(sent) == min(sent) < 8000
