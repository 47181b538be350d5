"""A request that starts from the prefix cache gets what a cold run gets."""

import numpy as np
import pytest

from tests.support import assert_nothing_is_held, greedy, random_prompts, small_llm, solo, token_ids

SHARED, A, B, C = (prompt["prompt_token_ids"] for prompt in random_prompts([300, 150, 100, 30]))


def ask(llm, tokens, params=None):
    return llm.generate({"prompt_token_ids": tokens}, params or greedy(8, logprobs=0))[0]


def assert_as_cold(llm, results, params=None):
    for result in results:
        llm.reset_prefix_cache()
        cold = ask(llm, result.prompt_token_ids, params)
        assert cold.num_cached_tokens == 0
        assert token_ids([result]) == token_ids([cold])
        assert result.outputs[0].cumulative_logprob == pytest.approx(cold.outputs[0].cumulative_logprob, abs=1e-4)


@pytest.fixture(autouse=True)
def _empty(llm):
    llm.reset_prefix_cache()


@pytest.mark.parametrize(
    ("name", "options", "cached"),
    [
        # A hybrid has no state at the point where two prompts part until it has seen both.
        ("hybrid", {}, [0, 0, 384, 256, 384]),
        ("m2", {}, [0, 256, 384, 256, 384]),
        ("m3", {}, [0, 256, 384, 256, 384]),
        pytest.param("hybrid", {"tensor_parallel_size": 4}, [0, 0, 384, 256, 384], marks=pytest.mark.slow),
    ],
)
def test_prompts_that_part_inside_a_page(llm, checkpoint, name, options, cached):
    llm = llm if (name, options) == ("hybrid", {}) else small_llm(checkpoint(name), **options)
    results = [ask(llm, SHARED + ending) for ending in (A, B, B, C, A)]
    assert [result.num_cached_tokens for result in results] == cached
    assert_as_cold(llm, results)


def test_a_second_turn_starts_inside_the_first_reply_or_after_the_first_prompt(llm):
    reply = token_ids([ask(llm, A, greedy(240))])[0]
    results = [ask(llm, A + reply + C), ask(llm, A + C)]
    assert [result.num_cached_tokens for result in results] == [384, 128]
    assert_as_cold(llm, results)


@pytest.mark.parametrize(("length", "cached"), [(128, 0), (129, 128), (256, 128)])
def test_the_last_token_is_always_fed(llm, length, cached):
    _, again = ask(llm, SHARED[:length]), ask(llm, SHARED[:length])
    assert again.num_cached_tokens == cached
    assert_as_cold(llm, [again])


def test_a_page_is_known_by_everything_before_it(llm):
    ask(llm, A[:128] + SHARED[:129]), ask(llm, SHARED[128:257])
    result = ask(llm, SHARED[128:256] + SHARED[:129])
    assert result.num_cached_tokens == 128
    assert_as_cold(llm, [result])


def test_penalties_count_the_cached_tokens(llm):
    params = greedy(12, repetition_penalty=3, logprobs=0)
    ask(llm, SHARED), ask(llm, C, params)
    result = ask(llm, SHARED, params)
    assert result.num_cached_tokens == 256
    assert_as_cold(llm, [result], params)


def test_tokens_whose_logits_are_wanted_are_fed(llm):
    expected = llm.logits(SHARED)
    ask(llm, SHARED)
    scored = ask(llm, SHARED, greedy(1, prompt_logprobs=0))
    assert (scored.num_cached_tokens, len(scored.prompt_logprobs)) == (0, 300)
    np.testing.assert_array_equal(llm.logits(SHARED), expected)


def test_many_requests_share_a_cache_that_is_too_small(llm, checkpoint):
    cramped = small_llm(checkpoint("hybrid"), kv_cache_memory_bytes=7 * 2 * 2 * 128 * 16 * 4, max_num_snapshots=2)
    random = np.random.RandomState(4)
    prompts = [{"prompt_token_ids": [SHARED, A][i % 3 == 0][: random.randint(100, 300)] + B[i:]} for i in range(24)]
    params = [greedy(random.randint(1, 60)) for _ in prompts]
    results = cramped.generate(prompts, params)
    assert sum(result.num_cached_tokens > 0 for result in results) >= 5
    assert token_ids(results) == token_ids(solo(llm, prompts, params))
    assert_nothing_is_held(cramped._engine.schedulers[0].allocator)


def test_it_can_be_turned_off(checkpoint):
    llm = small_llm(checkpoint("m2"), enable_prefix_caching=False)
    assert [ask(llm, SHARED).num_cached_tokens for _ in range(2)] == [0, 0]


def test_prefixes_are_shared_only_under_one_salt(llm):
    (prompt,) = random_prompts([200], seed=77)
    salted = [prompt | {"cache_salt": salt} for salt in "aba"]
    assert [llm.generate(each, greedy(1))[0].num_cached_tokens for each in [*salted, prompt]] == [0, 0, 128, 0]
