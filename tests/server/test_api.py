"""One real server process, driven by the official client."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import jsonschema
import numpy as np
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from scipy.special import log_softmax

from minimax_jax import SamplingParams
from tests import numpy_model
from tests.chat.helpers import tool
from tests.chat.test_parser import m2
from tests.server.conftest import KEY, client_of, running
from tests.structured.test_grammar import ADD, JSON
from tests.support import greedy, small_llm

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [tool("add", {"a": {"type": "integer"}, "s": {"type": "string"}})]
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(folder):
    with running(
        folder, "--api-key", KEY, "--api-key", "second", "--max-queued", 4, "--max-request-bytes", 100_000
    ) as server:
        yield server.wait_until_ready()
        assert server.wait_until_idle()["compilations_total"] == 0


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(scope="module")
def llm(folder):
    return small_llm(folder)


def say(text, **options):
    return {"model": "tiny", "user": json.dumps({"say": text, **options})}


def chat(client, streamed, **request):
    if not streamed:
        return client.chat.completions.create(**request)
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def post(server, path, **options):
    return httpx2.post(
        f"{server.url}/v1/{path}", headers={"Authorization": f"Bearer {KEY}"}, trust_env=False, **options
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_a_whole_tool_round_trip(client, llm, streamed):
    written = "I should add.\n</think>\n\nSure é.\n" + m2(("a", "42"), ("s", " 42\n"))
    first = chat(client, streamed, messages=HI, tools=TOOLS, **say(written))
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.message.content) == ("I should add.", "Sure é.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 42, "s": " 42\n"})
    assert (choice.finish_reason, first.usage.completion_tokens) == ("tool_calls", len(written.encode()) + 1)

    messages = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "84"}]
    second = chat(client, streamed, messages=messages, tools=TOOLS, **say("Good.</think>It is 84."))
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("It is 84.", "stop")
    # The second prompt is the first, the very tokens that the model wrote, and the result.
    rest = llm.get_tokenizer().encode("<|tool|>84<|end|><|assistant|><think>\n")
    assert second.usage.prompt_tokens == first.usage.total_tokens + len(rest)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens // 128 * 128 > 0


@pytest.mark.parametrize("streamed", [False, True])
def test_chat_gives_what_the_offline_engine_gives(client, llm, streamed):
    options = {"n": 2, "seed": 5, "temperature": 0.8, "top_p": 0.9, "max_tokens": 12, "presence_penalty": 0.5}
    (expected,) = llm.chat(HI, SamplingParams(logprobs=2, **options))
    reply = chat(client, streamed, model="tiny", messages=HI, logprobs=True, top_logprobs=2, **options)
    assert expected.outputs[0].token_ids != expected.outputs[1].token_ids
    for choice, output in zip(reply.choices, expected.outputs, strict=True):
        assert getattr(choice.message, "reasoning_content", "") == output.message["reasoning_content"]
        assert choice.finish_reason == output.finish_reason
        assert sum(each.logprob for each in choice.logprobs.content) == pytest.approx(output.cumulative_logprob, 1e-4)
        for each, token, found in zip(choice.logprobs.content, output.token_ids, output.logprobs, strict=True):
            assert token > 255 or each.bytes == [token]
            best = sorted((one.logprob for one in found.values()), reverse=True)[:2]
            assert [one.logprob for one in each.top_logprobs] == pytest.approx(best, abs=1e-4)
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == sum(len(output.token_ids) for output in expected.outputs)


def test_completions_take_several_prompts_as_text_or_ids(client, llm):
    expected = [result.outputs[0].text for result in llm.generate(["Once", "upon"], greedy(9))]
    for prompt in (["Once", "upon"], [list(b"Once"), list(b"upon")]):
        reply = client.completions.create(prompt=prompt, n=2, max_tokens=9, **GREEDY)
        assert [choice.text for choice in reply.choices] == [text for text in expected for _ in range(2)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 36)
    chunks = client.completions.create(prompt=list(b"Once"), max_tokens=9, echo=True, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Once" + expected[0]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_the_float64_equations_do(client, folder, max_tokens):
    prompt = "é" + "Once upon a time. " * 9
    tokens = list(prompt.encode())
    expected = log_softmax(numpy_model.logits(*numpy_model.read(folder), tokens), axis=-1)
    for _ in range(2):
        (choice,) = client.completions.create(
            prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens, **GREEDY
        ).choices
        found = choice.logprobs
        assert choice.text.startswith(prompt)
        assert (len(found.tokens), found.token_logprobs[0]) == (len(tokens) + max_tokens, None)
        assert (found.tokens[:3], found.text_offset[:4]) == (["bytes:\\xc3", "bytes:\\xa9", "O"], [0, 0, 1, 2])
        own, best = expected[np.arange(len(tokens) - 1), tokens[1:]], expected.max(-1)[:-1]
        assert found.token_logprobs[1 : len(tokens)] == pytest.approx(own, abs=1e-4)
        assert [max(top.values()) for top in found.top_logprobs[1 : len(tokens)]] == pytest.approx(best, abs=1e-4)


def test_a_stream_splits_no_character_and_shows_no_part_of_a_stop_string(client):
    chunks = list(client.completions.create(prompt="a", stop="END", stream=True, **say("é😀 EN END more")))
    assert [chunk.choices[0].text for chunk in chunks] == ["é", "😀", " ", "EN ", ""]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_grammar_holds_random_weights_while_another_request_runs_free(client, llm):
    schema = JSON["json_schema"]["schema"]
    request = {"model": "tiny", "prompt": "a", "n": 3, "seed": 0, "max_tokens": 400}
    with ThreadPoolExecutor() as pool:
        free = pool.submit(client.completions.create, prompt="Once", max_tokens=60, **GREEDY)
        held = client.completions.create(**request, extra_body={"response_format": JSON})
    assert free.result().choices[0].text == llm.generate("Once", greedy(60))[0].outputs[0].text
    for choice in held.choices:
        jsonschema.validate(json.loads(choice.text), schema)
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize("streamed", [False, True])
def test_tool_choice_makes_random_weights_call(client, streamed):
    """With no generation prompt, nothing has opened the reasoning, which these weights would never close."""
    settings = {"chat_template_kwargs": {"add_generation_prompt": False}}
    named = {"type": "function", "function": {"name": "add"}}
    reply = chat(
        client, streamed, model="tiny", messages=HI, tools=[ADD], tool_choice=named, seed=1, n=4, extra_body=settings
    )
    called = [choice for choice in reply.choices if not getattr(choice.message, "reasoning_content", "")]
    assert called
    for choice in called:
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), ADD["function"]["parameters"])
        assert choice.finish_reason == "tool_calls"


def test_tool_choice_none_neither_offers_nor_parses_calls(client):
    reply = client.chat.completions.create(messages=HI, tools=TOOLS, tool_choice="none", **say("</think>" + m2()))
    assert (reply.choices[0].message.content, reply.choices[0].message.tool_calls) == (m2(), None)
    assert reply.usage.prompt_tokens < 20


@pytest.mark.parametrize("streamed", [False, True])
def test_reasoning_comes_in_the_fields_that_clients_read(client, streamed):
    def message(**fields):
        return chat(client, streamed, messages=HI, extra_body=fields, **say("Hm.\n</think>\n\nYes")).choices[0].message

    assert (message().reasoning, message().reasoning_content) == ("Hm.", "Hm.")
    apart = message(reasoning_split=True)
    assert (apart.content, [each["text"] for each in apart.reasoning_details]) == ("Yes", ["Hm."])
    assert message(reasoning_split=False).content == "<think>\nHm.\n</think>\n\nYes"


@pytest.mark.parametrize("streamed", [False, True])
def test_stop_strings_count_only_in_the_answer(client, streamed):
    reply = chat(client, streamed, messages=HI, stop=["\n", "8", ">"], **say("8\nor 9\n</think>\n\nIt is 98."))
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("8\nor 9", "It is 9")


def test_what_cannot_change_a_reply_is_taken_and_changes_no_token(client):
    def ids(tools=TOOLS, messages=HI, **fields):
        fields |= {"ignore_eos": True, "return_token_ids": True}
        reply = chat(client, False, **GREEDY | {"extra_body": fields}, messages=messages, tools=tools, max_tokens=3)
        return reply.prompt_token_ids, reply.choices[0].token_ids

    marked = {"cache_control": {"type": "ephemeral"}}
    tools = [{**TOOLS[0], **marked, "function": TOOLS[0]["function"] | {"strict": None}}]
    messages = [{"role": "user", "name": None, "content": [{"type": "text", "text": "Hi", **marked}]}]
    fields = {"metadata": {"a": "b"}, "store": True, "service_tier": "auto", "prompt_cache_key": "k", "audio": None}
    fields |= {
        "modalities": ["text"],
        "stream_options": {},
        "reasoning_effort": "high",
        "thinking": {"type": "adaptive"},
    }
    assert ids(tools, messages, **fields) == ids()
    assert ids(reasoning_effort="none")[0] == ids(thinking=False)[0] == ids()[0] + list(b"\n</think>\n\n")


def test_vllms_fields_in_a_stream(client):
    fields = {"return_token_ids": True, "min_tokens": 2, "include_stop_str_in_output": True, "bad_words": ["AAA"]}
    fields |= {
        "continue_final_message": True,
        "add_generation_prompt": False,
        "structured_outputs": {"regex": "[A-C]+"},
    }
    request = {"model": "tiny", "messages": [*HI, {"role": "assistant", "content": "So"}], "stop": ["A", "BA"]}
    request |= {"logit_bias": {"65": 100, "66": 50}, "stream": True, "extra_body": fields}
    first, *others = client.chat.completions.create(**request)
    assert first.prompt_token_ids[-2:] == list(b"So")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in others) == "AABA"
    assert [token for chunk in others for token in getattr(chunk.choices[0], "token_ids", ())] == list(b"AABA")


def test_a_call_that_was_cut_off_can_be_sent_back(client):
    written = "</think>" + m2(("s", "a long poem"))
    first = client.chat.completions.create(messages=HI, tools=TOOLS, max_tokens=written.index("poem"), **say(written))
    (call,) = first.choices[0].message.tool_calls
    assert call.function.arguments == '{"s": "a long '
    messages = [*HI, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Cut off."}]
    assert (
        client.chat.completions.create(messages=messages, tools=TOOLS, **say("</think>Oh")).choices[0].message.content
        == "Oh"
    )


def test_a_prompt_that_is_too_long_has_the_code_that_agents_compact_on(client):
    for length in (600, 90_000):
        with pytest.raises(openai.BadRequestError) as refused:
            client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "a" * length}])
        assert refused.value.code == "context_length_exceeded"


def test_prefixes_are_shared_only_under_one_key_and_one_salt(server):
    def cached(key, **fields):
        with client_of(server, key) as client:
            reply = client.completions.create(model="tiny", prompt="PIN 1234 " * 20, max_tokens=1, extra_body=fields)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(KEY), cached("second"), cached(KEY, cache_salt="a")] == [0, 0, 0]
    assert [cached(KEY), cached("second"), cached(KEY, cache_salt="a")] == [128] * 3


def test_the_key_and_the_models_name_are_checked(server, client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 512)]
    assert server.url.startswith("http://127.0.0.1:")
    with client_of(server, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.completions.create(model="tiny", prompt="a")
    with pytest.raises(openai.NotFoundError, match="has the model 'tiny'"):
        client.completions.create(model="gpt", prompt="a")
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        client.embeddings.create(model="tiny", input="a")


BAD = [
    ("completions", b"{", "not valid JSON"),
    ("completions", b"[" * 90_000, "not valid JSON"),
    ("completions", b"[]", "must be a JSON object"),
    ("completions", b'{"prompt": "\\ud800"}', "not valid Unicode"),
    ("completions", b'{"prompt": "a", "temperature": NaN}', "temperature must be"),
    ("completions", {}, "prompt: Field required"),
    ("completions", {"prompt": ""}, "is empty"),
    ("completions", {"prompt": [1, 288]}, "out of range"),
    ("completions", {"prompt": [10**30]}, "integer token ids"),
    ("completions", {"prompt": "a" * 512}, "max_model_len is 512"),
    ("completions", {"prompt": "a", "suffix": "b"}, "does not implement suffix"),
    ("completions", {"prompt": "a", "best_of": 3}, "does not implement best_of"),
    ("completions", {"prompt": "a", "logit_bias": {"x": 5}}, "logit_bias must map token ids"),
    ("completions", {"prompt": "a", "max_tokens": 0}, "only with echo"),
    ("completions", {"prompt": "a", "top_p": "0.5"}, "top_p: Input should be a valid number"),
    ("completions", {"prompt": "a", "n": 100}, "this server holds 8"),
    ("completions", {"prompt": "a", "n": 1028}, "n: Input should be less than or equal to 128"),
    ("completions", {"prompt": [1.0] * 9000}, "prompt.0.0: Input should be a valid integer"),
    ("chat/completions", {"messages": [{}] * 20_001}, "at most 20000 items"),
    ("completions", {"prompt": "a", "stop": ["b"] * 65}, "at most 64"),
    ("completions", {"prompt": "a", "structured_outputs": {"regex": "a"}, "response_format": JSON}, "not both"),
    ("chat/completions", {"messages": []}, "non-empty list"),
    ("chat/completions", {"messages": HI, "reasoning_effort": "some"}, "reasoning_effort: Input should be"),
    ("chat/completions", {"messages": HI, "modalities": ["audio"]}, "does not implement modalities"),
    ("chat/completions", {"messages": HI, "top_logprobs": 2}, "needs logprobs"),
    ("chat/completions", {"messages": HI, "tool_choice": "required"}, "not in tools"),
    ("chat/completions", {"messages": HI, "tools": [{"type": "web_search"}]}, 'must have the type "function"'),
    ("chat/completions", {"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}, "no setting"),
    ("chat/completions", {"messages": [{"role": "assistant", "tool_calls": 5}]}, "must be a list"),
    ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
    (
        "chat/completions",
        {"messages": HI, "response_format": JSON | {"json_schema": {"schema": {"type": "cow"}}}},
        "cow",
    ),
]


def test_bad_requests_get_400s_and_disturb_no_one(server, client):
    stream = client.completions.create(prompt="a", stream=True, max_tokens=200, **say("x" * 99, pause=0.01))
    for path, body, message in BAD:
        response = post(server, path, content=body if isinstance(body, bytes) else json.dumps(body))
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error"), error
        assert message in error["message"]
    assert "".join(chunk.choices[0].text for chunk in stream) == "x" * 99


def test_a_large_request_gets_413_with_or_without_a_length(server):
    for content in (b" " * 100_001, iter([b" " * 60_000] * 2)):
        assert post(server, "completions", content=content).status_code == 413


def test_a_full_queue_gets_429_and_clients_that_leave_free_their_places(server, client):
    before, slow = server.wait_until_idle(), {"prompt": "a", "max_tokens": 500, **say("x" * 500, pause=0.1)}
    streams = [client.completions.create(stream=True, n=4, **slow) for _ in range(2)]
    next(streams[0])
    with pytest.raises(openai.RateLimitError):
        client.completions.create(model="tiny", prompt="a")
    assert server.metrics()["slots_used"] == 4
    for stream in streams:
        stream.close()
    server.wait_until_idle()
    with pytest.raises(openai.APITimeoutError):
        client.completions.create(timeout=1, n=8, **slow)
    abandoned = 'sequences_total{reason="abandoned"}'
    assert server.wait_until_idle()[abandoned] - before.get(abandoned, 0) == 16


@pytest.mark.live
def test_the_evaluation_recipe(server, folder, llm, tmp_path):
    """A log-likelihood is checked against the float64 equations, and a generated answer against `LLM.chat`."""
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": "Is it so?", "choices": ["yes", "no"], "right": 0}))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}}}
    common |= {"test_split": "test", "doc_to_text": "question"}
    tasks = {
        "score": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "right"},
        "generate": {
            "output_type": "generate_until",
            "doc_to_target": "question",
            "generation_kwargs": {"until": ["a"]},
        },
    }
    variables = {"URL": server.url, "OPENAI_API_KEY": KEY, "TOKENIZER": str(folder), "MAX_TOKENS": "20"}
    variables |= {"TEMPERATURE": "0", "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    samples = {}
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task | {"task": f"local_{name}"}))
        command = ["sh", Path(__file__).parents[2] / "examples" / "evaluate.sh", name, f"local_{name}"]
        command += ["--include_path", tmp_path, "--log_samples", "--output_path", tmp_path / "results"]
        run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr[-3000:]
        samples[name] = json.loads(next(tmp_path.glob(f"results/*/samples_local_{name}*")).read_text())

    for (found, _), answer in zip(samples["score"]["filtered_resps"], (b" yes", b" no"), strict=True):
        logits = numpy_model.logits(*numpy_model.read(folder), list(b"Is it so?" + answer))[8:-1]
        assert float(found) == pytest.approx(log_softmax(logits, -1)[range(len(answer)), list(answer)].sum(), abs=1e-3)
    (result,) = llm.chat([{"role": "user", "content": "Is it so?"}], greedy(20, ignore_eos=False))
    assert samples["generate"]["filtered_resps"] == [result.outputs[0].message["content"]]
