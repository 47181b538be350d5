"""Images through each protocol."""

import httpx2
import pytest

from tests.multimodal.test_preprocessing import claiming
from tests.server.conftest import running
from tests.tiny_vision import data_url, encoded, movie, picture

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def post(seeing):
    with running(seeing, "--max-num-seqs", 1) as server, httpx2.Client(trust_env=False, timeout=120) as client:
        server.wait_until_ready()
        yield lambda path, body: client.post(server.url + path, json={"temperature": 0, **body})


def bodies(url):
    """One conversation, with the picture in a user's message and again in a tool's result."""
    chat = {"type": "image_url", "image_url": {"url": url}}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [chat, {"type": "text", "text": "Look" * 25}]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [chat]},
    ]
    yield "/v1/chat/completions", {"messages": messages, "max_tokens": 8}

    inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    block = {"type": "image", "source": inline if url.startswith("data:") else {"type": "url", "url": url}}
    messages = [
        {"role": "user", "content": [block, {"type": "text", "text": "Look" * 25}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [block]}]},
    ]
    yield "/v1/messages", {"messages": messages, "max_tokens": 8}

    part = {"type": "input_image", "image_url": url, "detail": "auto"}
    items = [
        {"role": "user", "content": [part, {"type": "input_text", "text": "Look" * 25}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [part]},
    ]
    yield "/v1/responses", {"input": items, "max_output_tokens": 8}


def test_every_protocol_gives_one_prompt_and_shares_its_cache(post):
    chat, messages, responses = (post(*each).json() for each in bodies(data_url(encoded(picture()))))
    assert chat["usage"]["prompt_tokens"] == responses["usage"]["input_tokens"] == 2 * 22 + 100 + len("f<|tool|>") + 6
    assert (
        messages["usage"]["cache_read_input_tokens"]
        == responses["usage"]["input_tokens_details"]["cached_tokens"]
        == 128
    )
    reply = chat["choices"][0]["message"]["content"]
    assert reply == messages["content"][0]["text"] == responses["output"][0]["content"][0]["text"]
    other = post(*next(bodies(data_url(encoded(picture(seed=1)))))).json()
    assert other["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert other["choices"][0]["message"]["content"] != reply


def test_a_video_part_takes_its_own_settings(post):
    video = {"url": data_url(movie([picture()] * 8, rate=2)), "fps": 2, "max_long_side_pixel": 56}
    body = {"messages": [{"role": "user", "content": [{"type": "video_url", "video_url": video}]}]}
    assert post("/tokenize", body).json()["tokens"].count(261) == 4 * 2 * 2


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (data_url(encoded(picture())[:999]), "damaged"),
        (data_url(claiming(50_000, 50_000)), "more than 80,000,000 pixels"),
        ("data:image/png;base64,é", "base64"),
        ("file:///absent.png", "allowed_local_media_path"),
        ("absent.png", "is not a data:"),
    ],
    ids=["damaged", "huge", "not base64", "a file", "a path"],
)
def test_a_bad_picture_gets_a_400_that_names_it(post, url, message):
    for path, body in bodies(url):
        reply = post(path, body)
        assert (reply.status_code, message in reply.json()["error"]["message"]) == (400, True), reply.text


@pytest.mark.parametrize("given", [None, 7, [], [[1]], {"url": 7}, {"url": {}}, {"url": "data:,", "detail": []}])
@pytest.mark.parametrize("kind", ["image_url", "image_pil", "video_url"])
def test_a_misshapen_part_gets_a_400(post, kind, given):
    body = {"messages": [{"role": "user", "content": [{"type": kind, kind: given}]}]}
    assert post("/v1/chat/completions", body).status_code == 400
