"""An engine beside a trainer: shared weights, updates, sleep, and the same probabilities."""

import jax
import numpy as np
import pytest

import minimax_jax
from minimax_jax import LLM, InputError, SamplingParams, token_logprobs
from tests.support import compilations, exhaustive, greedy, random_prompts, token_ids
from tests.training.helpers import QUICK

SIZES = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 64}
PROMPTS = random_prompts([130, 20])


@pytest.fixture
def model(checkpoint):
    return minimax_jax.load(checkpoint("hybrid"), **QUICK)


def scaled(model, donate=False):
    return jax.jit(lambda model: jax.tree.map(lambda x: x * 1.1, model), donate_argnums=[0] * donate)(model)


def test_an_update_compiles_nothing_and_leaves_no_stale_prefix(model, checkpoint):
    llm, updated = LLM(model, **SIZES), scaled(model)
    assert any(each is model.embed_tokens.weight.get_value() for each in llm._engine.runner.programs.weights)
    before = llm.generate(PROMPTS, greedy(6))
    assert token_ids(before) == token_ids(LLM(checkpoint("hybrid"), **QUICK, **SIZES).generate(PROMPTS, greedy(6)))
    assert llm.generate(PROMPTS, greedy(6))[0].num_cached_tokens == 128
    with compilations() as seen:
        llm.update_weights(updated)
        after = llm.generate(PROMPTS, greedy(6))
    assert (seen, after[0].num_cached_tokens) == ([], 0)
    assert token_ids(before) != token_ids(after) == token_ids(LLM(updated, **SIZES).generate(PROMPTS, greedy(6)))

    llm.update_weights(minimax_jax.load(checkpoint("hybrid"), dtype="float32", data_parallel_size=3))
    assert token_ids(llm.generate(PROMPTS, greedy(6))) == token_ids(before)


def test_a_step_that_donates_the_weights_is_named_and_an_update_mends_it(model):
    llm, expected = LLM(model, **SIZES), token_ids(LLM(scaled(model), **SIZES).generate(PROMPTS, greedy(4)))
    updated = scaled(model, donate=True)
    with pytest.raises(InputError, match="donated to a training step"):
        llm.generate(PROMPTS, greedy(4))
    with pytest.raises(InputError, match="Give the model that the step returned"):
        llm.update_weights(model)
    llm.update_weights(updated)
    assert token_ids(llm.generate(PROMPTS, greedy(4))) == expected


def test_sleep_frees_the_cache_and_a_stream_goes_on_afterwards(model):
    llm = LLM(model, **SIZES)
    expected, stream = llm.generate("Hello", greedy(30))[0].outputs[0].text, llm.stream("Hello", greedy(30))
    first, state = next(stream), llm._engine.runner.state
    llm.sleep()
    llm.wake_up(tags=["weights"])
    assert all(array.is_deleted() for array in jax.tree.leaves(state))
    with pytest.raises(InputError, match="asleep"):
        llm.generate("Hello")
    llm.update_weights(model)
    llm.wake_up()
    assert first + "".join(stream) == expected


def test_mistakes_are_named(model, checkpoint):
    with pytest.raises(InputError, match="dtype is for loading a checkpoint"):
        LLM(model, dtype="float32")
    with pytest.raises(InputError, match=r"has layers\.0\..*lora_a, unlike the engine's"):
        LLM(model, **SIZES).update_weights(minimax_jax.add_lora(model, 2, jax.random.key(0)))
    with pytest.raises(InputError, match="does not work with speculative_config"):
        LLM(model, enable_return_routed_experts=True, speculative_config={"method": "ngram"})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "groups"), [("m3", 1), *exhaustive(("hybrid", 2), ("m2", 1))])
def test_the_trainer_finds_the_samplers_logprobs_and_experts(checkpoint, name, groups, record_property):
    """With forks, a cached prefix and preemption, each of which spares some token its own pass through the routers."""
    model = minimax_jax.load(checkpoint(name), **QUICK, data_parallel_size=groups)
    llm = LLM(model, **SIZES, enable_return_routed_experts=True)
    for pool in (each.allocator.pages for each in llm._engine.schedulers):
        [pool.take() for _ in range(pool.available - 4)]
    prompts = random_prompts([135]) * 2 + random_prompts([120, 118, 122], seed=1)
    llm.generate(prompts[0], greedy(1))
    results = llm.generate(prompts, SamplingParams(n=2, max_tokens=15, ignore_eos=True, logprobs=0, seed=0))
    assert results[0].num_cached_tokens
    assert any(each.preemptions for each in llm._engine.schedulers)

    rollouts = [(each.prompt_token_ids + one.token_ids, one) for each in results for one in each.outputs]
    tokens = np.array([[-1] * (150 - len(ids)) + ids for ids, _ in rollouts])
    found = np.asarray(token_logprobs(model, tokens, attention_mask=tokens >= 0))[:, -15:]
    sampled = [[each[t].logprob for t, each in zip(one.token_ids, one.logprobs, strict=True)] for _, one in rollouts]
    record_property("gap", float(np.abs(found - sampled).max()))
    np.testing.assert_allclose(found, sampled, atol=1e-4, rtol=0)
    experts = np.asarray(minimax_jax.intermediates(model, tokens, attention_mask=tokens >= 0)[1].routed_experts)
    for row, (ids, one) in zip(experts, rollouts, strict=True):
        assert one.routed_experts.dtype == np.uint8
        np.testing.assert_array_equal(one.routed_experts, row[-len(ids) : -1])
