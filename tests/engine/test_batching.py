"""Whatever else the engine is doing, a request gets the tokens of its solo run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from minimax_jax import SamplingParams
from minimax_jax.model.cache import bytes_per_device
from tests import numpy_model
from tests.support import compilations, greedy, random_prompts, small_llm, solo, token_ids

PAGE_BYTES = 2 * 2 * 128 * 16 * 4


def test_greedy_tokens_are_those_of_the_float64_equations(llm, checkpoint):
    (prompt,) = random_prompts([120])
    reply = token_ids(llm.generate(prompt, greedy(20)))[0]
    logits = numpy_model.logits(*numpy_model.read(checkpoint("hybrid")), prompt["prompt_token_ids"] + reply)
    assert reply == logits[119:-1, :260].argmax(-1).tolist()


def test_forty_prompts_through_four_slots(llm):
    random = np.random.RandomState(0)
    prompts = random_prompts([1, 2, 127, 128, 129, *random.randint(1, 300, 35)])
    params = [greedy(count) for count in (2, 9, 4, 7, *random.randint(1, 24, 36))]
    assert token_ids(llm.generate(prompts, params)) == token_ids(solo(llm, prompts, params))


def test_a_seeded_request_ignores_its_neighbours(llm):
    prompt, *others = random_prompts([30, 5, 90, 1, 200, 17])
    seeded = SamplingParams(seed=3, top_k=50, top_p=0.9, frequency_penalty=0.5, max_tokens=30, ignore_eos=True)
    alone = token_ids(llm.generate(prompt, seeded))[0]
    for place, noise in [
        (0, SamplingParams(min_p=0.2, repetition_penalty=2)),
        (2, greedy(9)),
        (5, SamplingParams(n=2)),
    ]:
        prompts, params = [*others[:place], prompt, *others[place:]], [noise] * place + [seeded] + [noise] * (5 - place)
        assert token_ids(llm.generate(prompts, params))[place] == alone
    seeded.seed = 4
    assert token_ids(llm.generate(prompt, seeded))[0] != alone


def test_preempted_requests_resume_exactly(llm, checkpoint):
    cramped = small_llm(checkpoint("hybrid"), max_model_len=None, kv_cache_memory_bytes=4 * PAGE_BYTES)
    prompts = random_prompts([100, 120, 125, 60, 250])
    options = {"max_tokens": 60, "ignore_eos": True, "prompt_logprobs": 0}
    params = [SamplingParams(seed=seed, presence_penalty=seed % 2, **options) for seed in range(5)]
    results, expected = cramped.generate(prompts, params), solo(llm, prompts, params)
    assert cramped._engine.schedulers[0].preemptions >= 2
    assert token_ids(results) == token_ids(expected)
    assert [len(result.prompt_logprobs) for result in results] == [100, 120, 125, 60, 250]


def test_stale_slots_and_pages_are_never_read(llm):
    prompts, runner = random_prompts([1, 13, 140]), llm._engine.runner
    expected = token_ids(llm.generate(prompts, greedy(5)))
    llm.reset_prefix_cache()
    runner.state = runner.state._replace(caches=jax.tree.map(lambda x: x * jnp.nan, runner.state.caches))
    assert token_ids(llm.generate(prompts, greedy(5))) == expected


@pytest.mark.parametrize("moment", ["before the state returns", "before the tokens are recorded"])
def test_ctrl_c_in_a_step_harms_no_other_request(llm, monkeypatch, moment):
    expected = llm.generate("Hello", greedy(40))[0].outputs[0].text
    stream = llm.stream("Hello", greedy(40))
    text = next(stream)

    runner = llm._engine.runner
    owner, name = (runner.programs if moment == "before the state returns" else runner), "forward"
    real = getattr(owner, name)

    def interrupted(*args, decode):
        result = real(*args, decode=decode)
        if decode:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("Another", greedy(5))
    assert text + "".join(stream) == expected


def test_a_decode_step_is_launched_before_the_last_is_read(llm, monkeypatch):
    runner, unread = llm._engine.runner, []
    real = runner.forward
    monkeypatch.setattr(
        runner,
        "forward",
        lambda chunks, decode: unread.append(chunks[0].sequence.unread) or real(chunks, decode=decode),
    )
    (result,) = llm.generate("Hello", greedy(5))
    assert unread == [0, 0, 1, 1, 1]
    assert result.metrics.arrival_time < result.metrics.first_token_time < result.metrics.finished_time


def test_the_step_after_a_stop_token_leaves_no_trace(llm):
    prompts = random_prompts([126, 3, 40, 127, 9, 60, 1, 30, 125])
    replies = token_ids(solo(llm, prompts, [greedy(12, frequency_penalty=1)] * len(prompts)))
    stops = [reply[place + 1] for place, reply in enumerate(replies)]
    results = llm.generate(prompts, [greedy(12, frequency_penalty=1, stop_token_ids=[stop]) for stop in stops])
    assert token_ids(results) == [reply[: reply.index(stop) + 1] for reply, stop in zip(replies, stops, strict=True)]


def test_a_warm_engine_compiles_nothing(checkpoint):
    llm = small_llm(checkpoint("hybrid"), tensor_parallel_size=4)
    with compilations() as warming:
        llm.warm_up()
    random = np.random.RandomState(0)
    options = [
        {"temperature": 0},
        {"top_k": 5, "logprobs": 3},
        {"top_p": 0.5, "seed": 1, "n": 2},
        {"min_p": 0.1, "prompt_logprobs": 2},
        {"repetition_penalty": 1.3, "stop": "a"},
    ]
    params = [SamplingParams(max_tokens=random.randint(1, 12), **options[i % 5]) for i in range(30)]
    with compilations() as running:
        llm.generate(random_prompts(random.randint(1, 200, 30)), params)
        llm.generate("alone", params[0])
        llm.logits(range(70), chunk_size=37)
    assert warming
    assert not running


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "fp8"])
def test_a_step_copies_no_cache_and_embeds_no_weights(checkpoint, dtype):
    runner = small_llm(checkpoint("hybrid"), kv_cache_dtype=dtype, max_model_len=16384, max_num_seqs=64)._engine.runner
    programs, state, bucket = runner.programs, runner.state, runner.buckets[0]
    lowered = [programs.lower_forward(bucket), next(programs.lower_sampler(bucket.rows))]
    model, sampler, fork = (
        each.compile().memory_analysis()
        for each in (*lowered, programs.fork.lower(state.caches, None, np.zeros(4, np.int32)))
    )
    assert model.alias_size_in_bytes + sampler.alias_size_in_bytes == bytes_per_device(state)
    assert sum(each.temp_size_in_bytes for each in (model, sampler, fork)) < state.caches[0].nbytes
    assert len(lowered[0].as_text()) < bytes_per_device(programs.weights) / 2
