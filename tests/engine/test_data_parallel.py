"""Groups of devices, each with its own sequences, give what one device gives."""

import functools
import itertools

import jax
import numpy as np
import pytest

from minimax_jax import InputError, SamplingParams, StructuredOutputsParams
from tests import tiny
from tests.support import (
    assert_nothing_is_held,
    compilations,
    exhaustive,
    greedy,
    random_prompts,
    small_llm,
    solo,
    token_ids,
)

USUAL = [("hybrid", 3, 2), ("m2", 4, 2), ("m3", 2, 4)]
ALL = [(name, *layout) for name in ("hybrid", "m2", "m3") for layout in [(2, 4), (4, 2), (3, 2)]]


@pytest.fixture(scope="module")
def engine(checkpoint):
    @functools.cache
    def make(name, groups=1, size=1):
        return small_llm(checkpoint(name), data_parallel_size=groups, tensor_parallel_size=size, max_num_seqs=2)

    return make


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        for one, other in zip(result.outputs, wanted.outputs, strict=True):
            assert one.token_ids == other.token_ids
            for found, right in zip(one.logprobs or (), other.logprobs or (), strict=True):
                assert [found[token].logprob for token in right] == pytest.approx(
                    [each.logprob for each in right.values()], abs=1e-4
                )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "groups", "size"), [*USUAL, *exhaustive(*(x for x in ALL if x not in USUAL))])
def test_logits_and_tokens_with_idle_groups_uneven_load_and_preemption(engine, name, groups, size):
    llm, (tokens, expected) = engine(name, groups, size), tiny.reference(name)
    runner, schedulers = llm._engine.runner, llm._engine.schedulers

    def spoil(array):
        return array * np.nan if array.dtype == np.float32 else array

    runner.state = runner.state._replace(caches=jax.tree.map(spoil, runner.state.caches))
    np.testing.assert_allclose(llm.logits(tokens.tolist(), 64), expected, atol=1e-4, rtol=0)

    rows = [[] for _ in range(groups)]
    lengths = [150 - 11 * group for group in range(groups)]
    scored = [llm._requests.scored(tokens[:n].tolist(), 64, own) for n, own in zip(lengths, rows, strict=True)]
    llm._engine.finish(scored)
    assert [each.group for each in scored] == list(range(groups))
    for length, own in zip(lengths, rows, strict=True):
        np.testing.assert_allclose(np.stack(own), expected[:length], atol=1e-4, rtol=0)

    prompts = random_prompts([120, 3, 110, 250, 125, 100, 1, 115, 122, 40, 126])
    params = [greedy(count, logprobs=3) for count in (30, 5, 28, 9, 20, 32, 2, 25, 14, 1, 12)]
    pools = [each.allocator.pages for each in schedulers]
    taken = [[pool.take() for _ in range(pool.available - 3)] for pool in pools]
    assert_same(llm.generate(prompts, params), solo(engine(name), prompts, params))
    assert sum(each.preemptions for each in schedulers)
    for scheduler, pages in zip(schedulers, taken, strict=True):
        list(map(scheduler.allocator.pages.give_back, pages))
        assert_nothing_is_held(scheduler.allocator)


@pytest.mark.slow
def test_forks_penalties_and_grammars_in_every_group_with_nothing_left_to_compile(engine):
    llm, prompts = engine(*USUAL[0]), random_prompts([130, 20, 33, 9, 50, 60])
    sampled = functools.partial(SamplingParams, seed=1, max_tokens=8, ignore_eos=True, top_k=20)
    digits = SamplingParams(temperature=0, max_tokens=9, structured_outputs=StructuredOutputsParams(regex=r"\d{6}"))
    penalized = sampled(repetition_penalty=1.5, presence_penalty=1, logit_bias={7: 3})
    params = [sampled(n=6), digits, penalized, digits, greedy(3, prompt_logprobs=1), penalized]
    expected = solo(engine("hybrid"), prompts, params)
    llm.warm_up()
    with compilations() as seen:
        for order in (slice(None), slice(None, None, -1)):
            assert_same(results := llm.generate(prompts[order], params[order])[order], expected)
    assert not seen
    found, right = (each[4].prompt_logprobs[1:] for each in (results, expected))
    assert list(map(list, found)) == list(map(list, right))


@pytest.mark.slow
def test_a_conversation_stays_with_its_prefix(engine):
    llm, prompts = engine(*USUAL[0]), random_prompts([140, 150, 160], seed=5)
    first = llm.generate(prompts, greedy(4))
    later = [{"prompt_token_ids": each.prompt_token_ids + each.outputs[0].token_ids + [9]} for each in first]
    for order in itertools.permutations(later):
        assert [each.num_cached_tokens for each in llm.generate(order, greedy(4))] == [128] * 3
    assert token_ids(llm.generate(later, greedy(4))) == token_ids(engine("hybrid").generate(later, greedy(4)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_parallel_size": 3, "tensor_parallel_size": 4}, "times data_parallel_size is 12, but JAX sees only 8"),
        ({"data_parallel_size": 9, "tensor_parallel_size": None}, "times data_parallel_size is 9"),
        ({"data_parallel_size": 2, "expert_parallel_size": 1}, "must be a multiple of data_parallel_size"),
        ({"data_parallel_size": 0}, "data_parallel_size must be"),
    ],
)
def test_layouts_that_cannot_be_are_refused(checkpoint, options, message):
    with pytest.raises(InputError, match=message):
        small_llm(checkpoint("m2"), **options)
