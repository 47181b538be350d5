"""What a request may ask for, and what comes back."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from minimax_jax import CheckpointError, InputError, SamplingParams
from minimax_jax.engine.detokenizer import ReplyText
from tests import numpy_model, tiny
from tests.support import greedy, small_llm, token_ids

PROMPT = "Once upon a time, in a land far away, there lived a model of some seventy bytes."
IDS = list(PROMPT.encode())


def test_results_have_vllms_shape(llm):
    results = llm.generate([PROMPT, {"prompt": PROMPT}, {"prompt_token_ids": np.array(IDS)}], greedy(6))
    assert [result.prompt for result in results] == [PROMPT, PROMPT, None]
    assert all(result.prompt_token_ids == IDS and result.outputs == results[0].outputs for result in results)
    (output,) = results[0].outputs
    assert (len(output.token_ids), output.finish_reason, output.logprobs) == (6, "length", None)
    assert output.text == bytes(token for token in output.token_ids if token < 256).decode(errors="replace")
    assert llm.generate([]) == []


def test_logprobs_are_those_of_the_float64_equations(llm, checkpoint):
    (result,) = llm.generate(PROMPT, SamplingParams(seed=0, temperature=2, max_tokens=5, logprobs=3, prompt_logprobs=3))
    output = result.outputs[0]
    tokens = IDS + output.token_ids
    expected = log_softmax(numpy_model.logits(*numpy_model.read(checkpoint("hybrid")), tokens[:-1]), axis=-1)

    assert result.prompt_logprobs[0] is None
    for token, found, row in zip(tokens[1:], result.prompt_logprobs[1:] + output.logprobs, expected, strict=True):
        order = np.argsort(-row).tolist()
        assert list(found) == list(dict.fromkeys([token, *order[:3]]))
        assert [entry.logprob for entry in found.values()] == pytest.approx(row[list(found)], abs=1e-4)
        assert [entry.rank for entry in found.values()] == [order.index(each) + 1 for each in found]
    assert result.prompt_logprobs[1][ord("n")].decoded_token == "n"
    total = expected[np.arange(len(IDS) - 1, len(expected)), output.token_ids].sum()
    assert output.cumulative_logprob == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 1.8}, {"presence_penalty": -1.5}, {"frequency_penalty": -0.4}]
)
def test_penalties_follow_their_definitions(llm, penalty):
    params = greedy(40, **penalty)
    reply = token_ids(llm.generate(PROMPT, params))[0]
    assert reply != token_ids(llm.generate(PROMPT, greedy(40)))[0]
    for step, logits in enumerate(llm.logits(IDS + reply)[len(IDS) - 1 : -1, :260]):
        for token in set(IDS + reply[:step]):
            logits[token] *= params.repetition_penalty ** -np.sign(logits[token])
        for token in set(reply[:step]):
            logits[token] -= params.presence_penalty + params.frequency_penalty * reply[:step].count(token)
        assert reply[step] == logits.argmax()


def test_n_gives_distinct_completions_that_a_seed_repeats(llm):
    first, again = (llm.generate(PROMPT, SamplingParams(n=6, seed=1))[0].outputs for _ in range(2))
    assert first == again
    assert [output.index for output in first] == list(range(6))
    assert len({tuple(output.token_ids) for output in first}) == 6
    assert token_ids(llm.generate(PROMPT)) != token_ids(llm.generate(PROMPT))


def test_stop_tokens_and_stop_strings(llm):
    full = llm.generate(PROMPT, greedy(40))[0].outputs[0]
    token = full.token_ids[10]
    output = llm.generate(PROMPT, greedy(40, stop_token_ids=[token]))[0].outputs[0]
    assert output.token_ids == full.token_ids[: full.token_ids.index(token) + 1]
    assert (output.finish_reason, output.stop_reason) == ("stop", token)

    stop = full.text[8:11]
    output = llm.generate(PROMPT, greedy(40, stop=["never", stop]))[0].outputs[0]
    assert (output.text, output.finish_reason, output.stop_reason) == (full.text.partition(stop)[0], "stop", stop)
    assert "".join(llm.stream(PROMPT, greedy(40, stop=stop))) == output.text


def test_the_checkpoint_gives_the_stop_token_and_the_default_settings(llm, checkpoint, tmp_path):
    reply = token_ids(llm.generate(PROMPT, greedy(16)))[0]
    folder = shutil.copytree(checkpoint("hybrid"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [reply[5]], "top_k": 1}))
    changed = small_llm(folder)
    output = changed.generate(PROMPT)[0].outputs[0]
    assert (output.token_ids, output.finish_reason) == (reply[: reply.index(reply[5]) + 1], "stop")
    assert token_ids(changed.generate(PROMPT, greedy(16))) == [reply]


def test_a_stop_token_that_the_model_lacks_is_refused(tmp_path):
    (tiny.write_checkpoint(tmp_path, "m2") / "generation_config.json").write_text('{"eos_token_id": 200020}')
    with pytest.raises(CheckpointError, match="stop token 200020"):
        small_llm(tmp_path)


def test_a_reply_ends_when_the_context_is_full(llm):
    output = llm.generate({"prompt_token_ids": [7] * 509}, greedy(None))[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (3, "length")


def test_rows_with_no_token_and_untrained_added_tokens_are_never_sampled(tmp_path):
    def blank(tensors):
        tensors["model.embed_tokens.weight"][[65, 256, 258]] = 0

    llm = small_llm(tiny.write_checkpoint(tmp_path, "hybrid", edit=blank))
    outputs = llm.generate("a", SamplingParams(temperature=1e4, n=8, max_tokens=500, ignore_eos=True, seed=0))[
        0
    ].outputs
    assert {token for output in outputs for token in output.token_ids} == set(range(260)) - {258}


def test_a_stream_is_lazy_and_closing_it_frees_its_request(llm):
    stream, scheduler = llm.stream(PROMPT, greedy(100)), llm._engine.schedulers[0]
    next(stream)
    assert len(scheduler.running[0].generated) < 10
    stream.close()
    assert not scheduler.running


def test_streams_can_be_interleaved(llm):
    expected = [result.outputs[0].text for result in llm.generate(["one", "two"], greedy(30))]
    one, two = llm.stream("one", greedy(30)), llm.stream("two", greedy(30))
    start, second = next(one), "".join(two)
    assert [start + "".join(one), second] == expected


@settings(deadline=None, derandomize=True)
@given(text=st.text("ab é世🙂", max_size=20), stop=st.text("ab🙂", min_size=1, max_size=3))
def test_shown_text_never_splits_a_character_or_shows_part_of_a_stop(llm, text, stop):
    reply, expected = ReplyText(llm._engine.tokenizer, SamplingParams(stop=stop)), text.partition(stop)[0]
    for byte in text.encode():
        stopped = reply.add(byte)
        assert expected.startswith(reply.text[: reply.settled])
        if stopped:
            break
    reply.close()
    assert reply.text[: reply.settled] == expected


def test_a_checkpoint_with_no_tokenizer_takes_token_ids_only(checkpoint, tmp_path):
    llm = small_llm(
        shutil.copytree(checkpoint("hybrid"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    )
    assert len(token_ids(llm.generate({"prompt_token_ids": IDS}, greedy(3)))[0]) == 3
    with pytest.raises(InputError, match="no tokenizer"):
        llm.generate(PROMPT)
    with pytest.raises(InputError, match="Stop strings need a tokenizer"):
        llm.generate({"prompt_token_ids": IDS}, greedy(3, stop="a"))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "Prompt 1 is empty"),
        ({"prompt_token_ids": []}, "Prompt 1 is empty"),
        ("x" * 512, "512 tokens, but max_model_len is 512"),
        ({"prompt_token_ids": [1, 288]}, "Token id 288 in Prompt 1 is out of range"),
        ({"prompt_token_ids": [-1]}, "Token id -1"),
        ({"prompt_token_ids": [1.5]}, "integer token ids"),
        ({"prompt_token_ids": [[1], [2]]}, "1-dimensional"),
        ({"prompt": "a", "multi_modal_data": {"image": b""}}, "takes only text"),
        ({"prompt": "a", "other": 1}, "must be a string"),
        ([1, 2], "must be a string"),
        ("\udcff", "not valid Unicode"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_other_runs(llm, monkeypatch, prompt, message):
    monkeypatch.delattr(type(llm._engine), "step")
    with pytest.raises(InputError, match=message):
        llm.generate(["fine", prompt])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-0.1, float("nan"), float("inf"), "1", None, [1.0]]),
        ("top_p", [0, 1.1]),
        ("top_k", [-2, 1.5, True, 2**40]),
        ("min_p", [-1, 2]),
        ("presence_penalty", [3]),
        ("frequency_penalty", [-3]),
        ("repetition_penalty", [0]),
        ("n", [0, 1.0]),
        ("max_tokens", [0, -5]),
        ("seed", [-1, 0.5]),
        ("logprobs", [-1, 21]),
        ("prompt_logprobs", [21]),
        ("stop", ["", [1], 5]),
        ("stop_token_ids", [[-1], 5, ["a"]]),
        ("ignore_eos", ["no"]),
    ],
)
def test_a_bad_sampling_value_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(InputError, match=name):
            SamplingParams(**{name: value})


def test_other_misuse_is_refused(llm):
    edited = SamplingParams()
    edited.top_p = 7
    for call, message in [
        (lambda: llm.generate("a", edited), "top_p"),
        (lambda: llm.generate(["a", "b"], [greedy(1)]), "2 prompts but 1 SamplingParams"),
        (lambda: llm.generate("a", {"temperature": 0}), "must be a SamplingParams"),
        (lambda: llm.generate("a", greedy(1, stop_token_ids=[999])), "Token id 999 in stop_token_ids"),
        (lambda: llm.stream("a", SamplingParams(n=2)), "one reply"),
        (lambda: llm.logits([1], chunk_size=0), "chunk_size"),
        (lambda: llm.logits([1] * 100, chunk_size=65), "max_num_batched_tokens is 64"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(("penalty", "repeats"), [(1e-40, True), (3e38, False)])
def test_an_extreme_repetition_penalty_is_only_a_strong_one(llm, penalty, repeats):
    prompt = list(range(40, 80))
    (result,) = llm.generate({"prompt_token_ids": prompt}, greedy(8, repetition_penalty=penalty))
    assert [token in prompt for token in result.outputs[0].token_ids] == [repeats] * 8
