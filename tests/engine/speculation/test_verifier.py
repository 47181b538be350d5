"""Whatever is drafted, a request gets what it would get with no drafts."""

import collections
import functools
import itertools
import json

import jax
import numpy as np
import pytest
import scipy.stats

from minimax_jax import SamplingParams, StructuredOutputsParams
from minimax_jax.engine.worker import steps
from minimax_jax.engine.worker.packing import Rows
from tests.engine.speculation.scripting import following, script
from tests.support import compilations, exhaustive, greedy, random_prompts, small_llm, solo, token_ids

USUAL = [("hybrid", "ngram", 1), ("m2", "eagle3", 4), ("m3", "dspark", 1)]
ALL = itertools.product(["hybrid", "m2", "m3"], ["ngram", "eagle3", "dspark"], [1, 4])
REST = [case for case in ALL if case not in USUAL]


@pytest.fixture(scope="module")
def plain(checkpoint):
    return functools.cache(lambda name: small_llm(checkpoint(name)))


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        for one, other in zip(result.outputs, wanted.outputs, strict=True):
            assert (one.token_ids, one.text) == (other.token_ids, other.text)
            assert (one.finish_reason, one.stop_reason) == (other.finish_reason, other.stop_reason)
            assert list(map(list, one.logprobs or ())) == list(map(list, other.logprobs or ()))
            assert one.cumulative_logprob == pytest.approx(other.cumulative_logprob, abs=2e-3)


@pytest.mark.parametrize(("target", "method", "devices"), [*USUAL, *exhaustive(*REST)])
def test_greedy_replies_in_mixed_batches_under_preemption_and_from_the_prefix_cache(
    engine, plain, target, method, devices
):
    """The replies cross a page's edge, and lie past the 32 tokens that the tiny M3's sparse layers attend to."""
    llm, prompts = engine(target, method, devices), random_prompts([110, 100, 3, 105, 250, 127])
    params, scheduler = [greedy(count, logprobs=1) for count in (40, 35, 50, 30, 20, 9)], llm._engine.schedulers[0]
    expected = solo(plain(target), prompts, params)
    assert_same(llm.generate(prompts, params), expected)

    script(llm, following(expected, right=lambda position: position * 7 % 11 % 4))
    llm.reset_prefix_cache()
    taken = [scheduler.allocator.pages.take() for _ in range(scheduler.allocator.pages.available - 4)]
    assert_same(llm.generate(prompts, params), expected)
    list(map(scheduler.allocator.pages.give_back, taken))
    stats = llm.spec_decoding_stats
    assert scheduler.preemptions
    assert stats.num_drafts > stats.num_accepted_tokens_per_pos[0] > stats.num_accepted_tokens_per_pos[2] > 0

    llm.generate(prompts[1:5], params[1:5])
    later = [{"prompt_token_ids": each.prompt_token_ids + each.outputs[0].token_ids + [5]} for each in expected[1:5]]
    script(llm, following(expected := solo(plain(target), later, [greedy(8, logprobs=1)] * 4)))
    assert_same(results := llm.generate(later, greedy(8, logprobs=1)), expected)
    assert any(each.num_cached_tokens for each in results)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "method"), [("hybrid", "eagle3"), *exhaustive(("m2", "ngram"), ("m3", "dspark"))])
def test_each_group_drafts_as_one_device_does(engine, plain, target, method):
    llm, prompts = engine(target, method, 2, data_parallel_size=2), random_prompts([110, 3, 125])
    expected, alone = solo(plain(target), prompts, [greedy(20, logprobs=1)] * 3), engine(target, method)
    drafts = [collections.defaultdict(list), collections.defaultdict(list)]
    for each, seen in zip((llm, alone), drafts, strict=True):

        def observe(chunk, tokens, draft, seen=seen, real=each._engine.policy.observe):
            seen[chunk.sequence.prompt_length, len(chunk.sequence.tokens)] = draft
            real(chunk, tokens, draft)

        each._engine.policy.observe = observe
        assert_same(each.generate(prompts, greedy(20, logprobs=1)), expected)
    common = [key for key in drafts[0].keys() & drafts[1].keys() if key[1] < key[0] + 16]
    assert len(common) > 15
    assert [drafts[0][key] for key in common] == [drafts[1][key] for key in common]

    script(llm, following(expected, right=lambda position: position % 4))
    assert_same(llm.generate(prompts, greedy(20, logprobs=1)), expected)
    assert llm.spec_decoding_stats.num_accepted_tokens_per_pos[2]


@pytest.mark.parametrize(("target", "method", "devices"), USUAL[::2])
def test_a_rejection_at_each_place_on_each_side_of_a_page_edge(engine, plain, target, method, devices):
    llm, prompts = engine(target, method, devices), random_prompts([123, 124, 125, 126])
    expected = plain(target).generate(prompts, greedy(14, logprobs=0))
    for right in range(4):
        script(llm, following(expected, lambda position, right=right: right))
        before = llm.spec_decoding_stats
        assert_same(llm.generate(prompts, greedy(14, logprobs=0)), expected)
        assert [count > 0 for count in llm.spec_decoding_stats.since(before).num_accepted_tokens_per_pos] == [
            place < right for place in range(3)
        ]


def test_steps_with_and_without_drafts_leave_the_lightning_state_and_its_snapshots_as_decoding_does(engine, plain):
    llm, (prompt,), lengths = engine("hybrid", "ngram"), random_prompts([100]), itertools.cycle([3, 0, 3, 1, 0, 0, 3])
    script(llm, following(expected := plain("hybrid").generate(prompt, greedy(50, logprobs=0)), lambda at: at % 4))
    llm._engine.policy.choose = lambda sequences: (
        0 if any(120 < each.length < 129 for each in sequences) else next(lengths)
    )
    assert_same(llm.generate(prompt, greedy(50, logprobs=0)), expected)
    later = {"prompt_token_ids": prompt["prompt_token_ids"] + expected[0].outputs[0].token_ids[:40]}
    script(llm, lambda sequence, position: [])
    (result,) = llm.generate(later, greedy(10))
    assert (result.num_cached_tokens, result.outputs[0].token_ids) == (128, expected[0].outputs[0].token_ids[40:])


def test_a_stop_at_a_pages_edge_leaves_no_snapshot_of_the_drafts_past_it(engine, plain):
    llm, (prompt,) = engine("hybrid", "ngram"), random_prompts([122])
    script(llm, following(whole := plain("hybrid").generate(prompt, greedy(14))))
    (reply,) = token_ids(llm.generate(prompt, greedy(14, stop_token_ids=[whole[0].outputs[0].token_ids[5]])))
    assert len(reply) == 6
    later, params = {"prompt_token_ids": [*prompt["prompt_token_ids"], *reply, 9]}, greedy(1, logprobs=0)
    script(llm, lambda sequence, position: [])
    assert_same(llm.generate(later, params), solo(plain("hybrid"), [later], [params]))


def test_a_rejected_token_never_reaches_the_prefix_cache(engine, plain):
    llm, (prompt,) = engine("m3", "dspark"), random_prompts([125])
    script(llm, following(expected := plain("m3").generate(prompt, greedy(3)), lambda position: 1))
    llm.generate(prompt, greedy(3))
    script(llm, lambda sequence, position: [])
    *reply, last = expected[0].outputs[0].token_ids
    for ending in (last ^ 1, last):
        later = {"prompt_token_ids": prompt["prompt_token_ids"] + reply + [ending, 9]}
        assert_same(
            results := llm.generate(later, greedy(3, logprobs=0)), plain("m3").generate(later, greedy(3, logprobs=0))
        )
        assert ending == last or not results[0].num_cached_tokens


def test_a_seed_keeps_its_reply_with_every_sampling_option(engine, plain):
    llm, prompts = engine("hybrid", "ngram"), random_prompts([20, 126, 5, 40, 127, 9])
    options = [
        {"top_k": 3, "frequency_penalty": 1.5, "logprobs": 2},
        {"top_p": 0.6, "presence_penalty": -2, "n": 3},
        {"min_p": 0.2, "repetition_penalty": 1.8, "temperature": 0.5},
        {"logit_bias": {65: 6, 66: 6}, "frequency_penalty": 0.4, "bad_words": ["AB"]},
        {"logit_bias": {256: 20}, "min_tokens": 7, "ignore_eos": False, "n": 2},
        {"prompt_logprobs": 1},
    ]
    params = [SamplingParams(**{"seed": 1, "max_tokens": 30, "ignore_eos": True} | each) for each in options]
    expected = plain("hybrid").generate(prompts, params)
    for right in (lambda position: 3), (lambda position: position % 4):
        script(llm, following(expected, right))
        assert_same(llm.generate(prompts, params), expected)
    assert llm.spec_decoding_stats.num_accepted_tokens > 100


def test_a_stop_at_each_drafted_token_gives_the_plain_reply(engine, plain):
    llm, (prompt,) = engine("hybrid", "ngram"), random_prompts([125])
    letters = {"logit_bias": dict.fromkeys(range(97, 123), 50), "frequency_penalty": 2}
    script(llm, following(whole := plain("hybrid").generate(prompt, greedy(14, **letters))))
    reply, text = whole[0].outputs[0].token_ids, whole[0].outputs[0].text
    for place in range(1, 9):
        for stop in (
            {"max_tokens": place + 1},
            {"stop_token_ids": [reply[place]]},
            {"stop": text[place - 1 : place + 1]},
        ):
            params = greedy(**{"max_tokens": 14} | letters | stop)
            assert_same(llm.generate(prompt, params), plain("hybrid").generate(prompt, params))


def test_a_grammar_holds_at_every_drafted_token(engine, plain):
    schema = {"type": "array", "items": {"enum": ["left", "right", 10]}, "minItems": 6, "maxItems": 6}
    llm, prompts = engine("hybrid", "ngram"), random_prompts([10, 30, 7])
    params = SamplingParams(seed=2, max_tokens=100, structured_outputs=StructuredOutputsParams(json=schema))
    expected = plain("hybrid").generate(prompts, params)
    assert all(len(json.loads(each.outputs[0].text)) == 6 for each in expected)
    for right in (3, 1):
        script(llm, following(expected, lambda position, right=right: right))
        assert_same(llm.generate(prompts, params), expected)
    assert llm.spec_decoding_stats.num_accepted_tokens_per_pos[2] > 10


def with_a_second_chance(sample):
    """The classic mistake: after a refusal, draw from the target's distribution again, the draft included."""

    @jax.jit
    def favoured(history, latest, logits, packed, usable, drafts):
        rows = Rows.unpack(packed)
        tries = steps.sample(history, latest, logits, rows._replace(key_low=~rows.key_low).pack(), usable, drafts)[2]
        hits = jax.numpy.pad(drafts, ((0, 0), (0, 1)), constant_values=-9).ravel() == tries
        return logits + 100 * hits[:, None] * jax.nn.one_hot(tries, logits.shape[1])

    def wrong(history, latest, logits, packed, usable, drafts):
        logits = logits if drafts is None else favoured(history, latest, logits, packed, usable, drafts)
        return sample(history, latest, logits, packed, usable, drafts)

    return wrong


def test_samples_follow_the_targets_probabilities_and_a_wrong_rule_does_not(engine, plain):
    llm, (prompt,), count = engine("hybrid", "ngram"), random_prompts([6]), 640

    @functools.cache
    def chances(*reply):
        logits = np.float64(plain("hybrid").logits(prompt["prompt_token_ids"] + list(reply))[-1, :260]) / 1.5
        best = np.argsort(-logits)[:2]
        return dict(zip(best.tolist(), np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True))

    replies = {(): 1.0}
    for _ in range(4):
        replies = {(*each, token): p * q for each, p in replies.items() for token, q in chances(*each).items()}
    unlikely = min(replies, key=replies.get)
    script(llm, lambda sequence, position: unlikely[position - 5 :])

    def p_value():
        params = [
            SamplingParams(n=128, seed=seed, top_k=2, temperature=1.5, max_tokens=4, ignore_eos=True)
            for seed in range(5)
        ]
        seen = collections.Counter(
            tuple(o.token_ids) for each in llm.generate([prompt] * 5, params) for o in each.outputs
        )
        assert seen.keys() <= replies.keys()
        return scipy.stats.chisquare([seen[each] for each in replies], [count * p for p in replies.values()]).pvalue

    assert p_value() > 0.01
    assert llm.spec_decoding_stats.num_accepted_tokens > count / 10
    llm._engine.runner.programs.sample = with_a_second_chance(llm._engine.runner.programs.sample)
    assert p_value() < 1e-4


def test_steps_are_launched_ahead_and_nothing_stale_is_read(engine, plain):
    llm, prompts = engine("m3", "dspark"), random_prompts([1, 140])
    runner, unread = llm._engine.runner, []
    pages = jax.tree.map(lambda x: x * np.nan, (runner.state.caches, runner.state.drafting))
    runner.state, real = runner.state._replace(caches=pages[0], drafting=pages[1]), runner.forward
    runner.forward = lambda chunks, decode: unread.append(chunks[0].sequence.unverified) or real(chunks, decode=decode)
    assert token_ids(llm.generate(prompts, greedy(8))) == token_ids(plain("m3").generate(prompts, greedy(8)))
    assert unread.count(3) >= 4


@pytest.mark.parametrize(("target", "method", "devices"), [USUAL[0], *exhaustive(*USUAL[1:])])
def test_a_warm_engine_compiles_nothing(engine, target, method, devices):
    llm, lengths = engine(target, method, devices), itertools.cycle([3, 3, 1, 0, 1])
    llm._engine.policy.choose = lambda sequences: next(lengths)
    llm.warm_up()
    options = [{"top_k": 5, "logprobs": 3}, {"n": 2, "frequency_penalty": 1}, {"bad_words": ["a"]}]
    params = [SamplingParams(max_tokens=5 + 4 * index, seed=0, **options[index % 3]) for index in range(7)]
    with compilations() as running:
        llm.generate(random_prompts([1, 200, 30, 70, 5, 9, 140]), params)
    assert not running
    assert llm.spec_decoding_stats.num_drafts


@pytest.mark.exhaustive
@pytest.mark.parametrize(("target", "method"), [("hybrid", "eagle3"), ("m3", "dspark")])
def test_the_programs_that_are_compiled_ahead_are_those_that_run(engine, target, method):
    llm = engine(target, method, devices=4)
    with llm._engine.runner.programs.compiling():
        pass
    with compilations() as warming:
        llm.warm_up()
    assert {each["fun_name"] for each in warming} <= {"jit(fork)", "jit(replace_row)"}
