"""What is particular to Messages and to Responses, and what must be alike on every route."""

import itertools
import json
import re

import anthropic
import httpx2
import jsonschema
import openai
import pytest

from tests.chat.test_parser import m2
from tests.server.agents import AGENTS, ChatAgent, MessagesAgent, ResponsesAgent
from tests.server.conftest import KEY, running

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 500},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"messages": HI},
    "/detokenize": {"tokens": [1]},
}
CALL = m2(("item", "pear")).replace("add", "weigh")
streamed_or_not = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture(scope="module")
def server(folder):
    flags = "--api-key", KEY, "--max-queued", 0, "--max-request-bytes", 100_000, "--ping-interval", 1
    # As in MiniMax's own guide to vLLM.
    flags += (
        "--trust-remote-code",
        "--enable_expert_parallel",
        "--enable-auto-tool-choice",
        "--compilation-config",
        "{}",
    )
    flags += "--tool-call-parser", "minimax_m2", "--reasoning-parser", "minimax_m2_append_think", "--block-size", 128
    with running(folder, *flags) as server:
        yield server.wait_until_ready()
        assert server.wait_until_idle()["compilations_total"] == 0


def post(server, path, headers=None, **fields):
    headers = {"x-api-key": KEY} if headers is None else headers
    return httpx2.post(server.url + path, json=BODIES[path] | fields, headers=headers, trust_env=False, timeout=60)


def scripted(**script):
    return {"user": json.dumps(script), "metadata": {"user_id": json.dumps(script)}}


def refusal(response):
    """Its status and message, if it has the shape of its route's protocol."""
    if "/messages" in response.url.path:
        return response.status_code, anthropic.types.ErrorResponse.model_validate(response.json()).error.message
    return response.status_code, openai.types.ErrorObject.model_validate(response.json()["error"]).message


def order(agent):
    return [kind.removeprefix("response.") for kind, _ in itertools.groupby(each["type"] for each in agent.http.seen)]


def test_the_order_of_a_messages_stream(server):
    (agent := MessagesAgent(server, streamed=True)).ask({"say": "Hm.</think>Sure." + CALL})
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert order(agent) == ["message_start", *block * 3, "message_delta", "message_stop"]
    assert (agent.last.stop_reason, bool(agent.last.content[0].signature)) == ("tool_use", True)


def test_the_order_of_a_responses_stream(server):
    (agent := ResponsesAgent(server, streamed=True)).ask({"say": "Hm.</think>Sure." + CALL})

    def item(name, parts=True):
        inner = ["content_part.added"] * parts + [f"{name}.delta", f"{name}.done"] + ["content_part.done"] * parts
        return ["output_item.added", *inner, "output_item.done"]

    items = [*item("reasoning_text"), *item("output_text"), *item("function_call_arguments", parts=False)]
    assert order(agent) == ["created", "in_progress", *items, "completed"]
    assert [each["sequence_number"] for each in agent.http.seen] == list(range(len(agent.http.seen)))
    assert agent.last.usage.output_tokens_details.reasoning_tokens == len("Hm.</think>")


@streamed_or_not
def test_why_a_message_stopped(server, streamed):
    def ask(text, **fields):
        (agent := MessagesAgent(server, streamed)).ask({"say": "</think>" + text}, **fields)
        return agent.last

    stopped = ask("one, two", stop_sequences=[","])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == ("stop_sequence", ",", "one")
    assert (ask("").stop_reason, ask("x" * 500).stop_reason) == ("end_turn", "model_context_window_exceeded")
    cut = ask(CALL, max_tokens=CALL.index("ear") + 8)
    assert (cut.stop_reason, cut.content[0].name) == ("max_tokens", "weigh")
    assert streamed or cut.content[0].input == {"item": "p"}


@streamed_or_not
def test_a_response_that_is_cut_off_is_incomplete(server, streamed):
    (agent := ResponsesAgent(server, streamed)).ask({"say": "Hm.</think>It is long."}, max_output_tokens=13)
    assert (agent.last.status, agent.last.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert ([item.status for item in agent.last.output], agent.last.output_text) == (["completed", "incomplete"], "It")


def test_reasoning_comes_back_from_its_encrypted_content_and_a_call_keeps_its_namespace(server):
    tools = [{"type": "namespace", "name": "shop", "description": "", "tools": [{"type": "function", "name": "weigh"}]}]
    script, counts = {"say": "A long thought.</think>" + CALL.replace("weigh", "shop__weigh")}, []
    for dropped in ("encrypted_content", "content"):
        agent = ResponsesAgent(server, streamed=False)
        ((id, name, _),) = agent.ask(script, tools=tools, include=["reasoning.encrypted_content"])[2]
        assert (name, agent.last.output[1].namespace) == ("weigh", "shop")
        agent.history[1] = agent.history[1].model_dump(exclude={dropped})
        agent.answer([(id, "5")])
        counts.append(agent.ask({"say": "</think>", "show": True}, tools=tools)[3][0])
    assert counts[0] == counts[1]
    assert str(list(b'invoke name="shop__weigh"'))[1:-1] in server.log


def test_a_last_message_of_the_assistants_is_continued(server):
    agent = MessagesAgent(server, streamed=False)
    agent.history.append({"role": "assistant", "content": "About "})
    assert agent.ask({"say": "five.", "show": True})[:2] == ("", "five.")
    assert re.findall("Prompt: (.*)", server.log)[-1].endswith(str(list(b"About "))[1:])


def test_formats_and_tool_choices_hold_random_weights(server):
    """With the reasoning turned off, since these weights would never end it."""
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    format, function = {"type": "json_schema", "schema": schema}, {"name": "f", "strict": True}
    off = {"thinking": {"type": "disabled"}}
    text = post(server, "/v1/messages", **off, output_config={"format": format}).json()["content"][0]["text"]
    choice = {"tools": [function | {"input_schema": schema}], "tool_choice": {"type": "tool", "name": "f"}}
    values = [json.loads(text), post(server, "/v1/messages", **off, **choice).json()["content"][0]["input"]]
    off = {"reasoning": {"effort": "none"}}
    text = post(server, "/v1/responses", **off, text={"format": format}).json()["output"][0]["content"][0]["text"]
    choice = {"tools": [{"type": "function", **function, "parameters": schema}], "tool_choice": "required"}
    call = post(server, "/v1/responses", **off, **choice, parallel_tool_calls=False).json()["output"][0]
    for value in (*values, json.loads(text), json.loads(call["arguments"])):
        jsonschema.validate(value, schema)


def test_vllms_parser_that_leaves_the_reasoning_in_the_content_is_honoured(server):
    agent = ChatAgent(server, streamed=False)
    assert agent.ask({"say": "Hm.</think>Yes"})[:2] == ("", "<think>\nHm.\n</think>\n\nYes")
    agent.history.pop()
    assert agent.ask({"say": "Hm.</think>Yes"}, extra_body={"reasoning_split": True})[:2] == ("Hm.", "Yes")
    assert "enable_expert_parallel is not needed" in server.log


@pytest.mark.parametrize("path", BODIES)
def test_keys_limits_and_a_full_queue_are_alike_on_every_route(server, path):
    assert refusal(post(server, path, headers={"x-api-key": "wrong"}))[0] == 401
    assert refusal(post(server, path, padding=" " * 100_000))[0] == 413
    assert refusal(post(server, path, model="other"))[0] == 404
    assert refusal(post(server, path, stream="yes")) == (400, "stream: Input should be a valid boolean.")
    slow = {"prompt": "a", "n": 4, "max_tokens": 500, "stream": True, **scripted(say="x" * 500, pause=0.02)}
    with httpx2.stream("POST", f"{server.url}/v1/completions", json=slow, headers={"x-api-key": KEY}, trust_env=False):
        full = post(server, path)
        assert (refusal(full)[0], full.headers["retry-after"]) == (429, "1")
    server.wait_until_idle()


@pytest.mark.parametrize("path", list(BODIES)[:4])
def test_a_silent_stream_is_kept_alive_and_a_client_that_leaves_frees_its_place(server, path):
    body, abandoned = (
        BODIES[path] | {"stream": True} | scripted(say="x" * 9, pause=1.2),
        'sequences_total{reason="abandoned"}',
    )
    before = server.wait_until_idle().get(abandoned, 0)
    with httpx2.stream("POST", server.url + path, json=body, headers={"x-api-key": KEY}, trust_env=False) as stream:
        signs = (
            line
            for line in stream.iter_lines()
            if line in (": keep-alive", "event: ping", "event: response.in_progress")
        )
        assert len(list(itertools.islice(signs, 1 + ("responses" in path)))) == 1 + ("responses" in path)
    assert server.wait_until_idle()[abandoned] == before + 1


@streamed_or_not
@pytest.mark.parametrize("kind", AGENTS)
def test_a_prompt_that_is_too_long_gets_the_error_that_makes_an_agent_compact(server, kind, streamed):
    (agent := kind(server, streamed)).history[0]["content"] = "a" * 600
    words = r"prompt is too long: \d+ tokens > 511 maximum" if kind is MessagesAgent else "context_length_exceeded"
    with pytest.raises(kind.library.BadRequestError) as refused:
        agent.ask({"say": ""})
    assert re.search(words, str(refused.value.body))


@pytest.mark.parametrize("kind", AGENTS)
def test_a_failure_within_a_stream_is_raised_by_the_client(server, kind):
    (agent := kind(server, streamed=True)).http.event_hooks["response"].clear()
    with pytest.raises(kind.library.APIError, match="No more is allowed"):
        agent.ask({"say": "Hm", "refuse": True})


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        ("/v1/messages", {"max_tokens": None}, "max_tokens: Field required"),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "content.0 is a block of type 'image'",
        ),
        ("/v1/messages", {"messages": [{"role": "tool", "content": ""}]}, "role must be"),
        ("/v1/messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "which this server lacks"),
        ("/v1/messages", {"tools": [{"input_schema": {}}]}, "tools.0.name: Field required"),
        ("/v1/messages", {"tool_choice": {"type": "tool", "name": "f"}}, "not in tools"),
        ("/v1/messages", {"mcp_servers": [{}]}, "does not implement mcp_servers"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "cannot take previous_response_id"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "stores nothing"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "only text and an image_url",
        ),
        ("/v1/responses", {"input": [{"type": "reasoning", "encrypted_content": "minimax-jax:é"}]}, "damaged"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "takes only functions"),
        ("/v1/responses", {"background": True}, "does not implement background"),
        ("/v1/chat/completions", {"web_search_options": {}}, "does not implement web_search_options"),
        ("/v1/completions", {"structured_outputs": {"regex": "[" + "\\" * 999}}, "cannot be enforced"),
        ("/tokenize", {"prompt": "a"}, "exactly one"),
        ("/detokenize", {"tokens": [288]}, "out of range"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, path, fields, message):
    status, said = refusal(post(server, path, **fields))
    assert (status, message in said) == (400, True), said


def test_tokens_the_version_and_the_models_card(server):
    chat = post(server, "/v1/chat/completions", max_tokens=1, return_token_ids=True).json()
    counted = post(server, "/tokenize").json()
    assert (counted["tokens"], counted["count"]) == (chat["prompt_token_ids"], chat["usage"]["prompt_tokens"])
    assert post(server, "/detokenize", tokens=counted["tokens"]).json() == {
        "prompt": "<|user|>Hi<|end|><|assistant|><think>\n"
    }
    assert post(server, "/tokenize", messages=None, prompt="é").json()["tokens"] == list("é".encode())
    assert re.fullmatch(r"[\d.]+", server.get("/version").json()["version"])
    (card,) = MessagesAgent(server, streamed=False).client.models.list()
    assert anthropic.types.ModelInfo.model_validate(card.to_dict()).id == "tiny"


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(server):
    start, secret = len(server.log), [{"role": "user", "content": "swordfish"}]
    for _ in range(2):
        post(server, "/v1/chat/completions", messages=secret, novelty="swordfish", **scripted(say="swordfish"))
    post(server, "/v1/messages", messages=[{"role": "user", "content": [{"type": "swordfish"}]}])
    log = server._wait_for(lambda: server.log[start:].count("POST") >= 3 and server.log[start:], seconds=20)
    line = r"POST '/v1/chat/completions' 200 in [\d.]+ s: \d+ prompt tokens \(0 cached\), 10 generated, .*; stop"
    assert (len(re.findall(line, log)), log.count("'novelty'"), "swordfish" in log) == (2, 1, False)
    assert "POST '/v1/messages' 400" in log
    server._wait_for(lambda: re.search(r"generated tokens a second; \d running, .* KV cache \d+% used", server.log), 30)
