"""A server with no key, among web pages, other users, and clients that send too much or stop."""

import json
import signal
import socket
import time

import httpx2
import pytest

from minimax_jax import InputError
from minimax_jax.config.engine import ServerOptions
from minimax_jax.server import bodies
from tests.server.conftest import running

PAGE, BODY = "http://localhost:3000", {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def server(folder):
    flags = "--allowed-origins", PAGE, "--allowed-hosts", "proxy.test", "--client-timeout", 1, "--max-queued", 124
    with running(folder, *flags) as server:
        yield server.wait_until_ready()


def post(server, body=BODY, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return httpx2.post(f"{server.url}/v1/completions", content=content, headers=headers, trust_env=False, timeout=60)


def connect(server, body, sent=None):
    """A client with little room to receive, which sends a request or the start of one and reads nothing."""
    (client := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.settimeout(60)
    client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    client.sendall((head + body[:sent]).encode())
    return client


def test_only_the_pages_and_names_that_are_allowed_are_served(server):
    for headers in ({"Origin": "https://other.test"}, {"Origin": "null"}, {"Host": "other.test:8000"}):
        assert post(server, **headers, **{"Content-Type": "text/plain"}).status_code == 403
        assert httpx2.get(f"{server.url}/metrics", headers=headers, trust_env=False).status_code == 403
    for headers in ({}, {"Origin": server.url}, {"Host": "localhost:1"}, {"Host": "[::1]"}, {"Host": "Proxy.test:1"}):
        assert post(server, **headers).status_code == 200
    assert post(server, Origin=PAGE).headers["access-control-allow-origin"] == PAGE
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, status in [(PAGE, 200), ("https://other.test", 400)]:
        reply = httpx2.options(f"{server.url}/v1/completions", headers=asking | {"Origin": origin}, trust_env=False)
        assert reply.status_code == status


def test_an_origin_that_could_never_match_is_refused():
    with pytest.raises(InputError, match="no path"):
        ServerOptions(allowed_origins=[PAGE + "/"])


def test_the_variable_holds_one_key_whatever_is_in_it(monkeypatch):
    monkeypatch.setenv("MINIMAX_JAX_API_KEY", "two words")
    assert (ServerOptions().keys, ServerOptions(api_key=["a", "b"]).keys) == (["two words"], ["a", "b"])


def test_with_no_key_asked_for_clients_are_still_kept_apart(server):
    clients = [{}, {"Authorization": "Bearer a"}, {"Authorization": "Bearer b"}, {"X-Forwarded-For": "127.0.0.9"}]
    for expected in (0, 128):
        replies = [post(server, BODY | {"prompt": "PIN 1234 " * 20}, **headers).json() for headers in clients]
        assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [expected] * 4


def test_oversized_requests_are_refused_in_little_memory(server):
    def peak():
        with open(f"/proc/{server.process.pid}/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))

    before = peak()
    for body, code in [
        (b'{"prompt": [' + b"1.0," * 2_000_000 + b"1.0]}", "request_too_large"),
        (b'{"prompt": [' + b"1.0," * (bodies.SPARE_VALUES - 9) + b"1.0]}", None),
        (json.dumps({f"k{index}": 1 for index in range(500_000)} | BODY).encode(), None),
        ({"prompt": "word " * 6_000_000}, "context_length_exceeded"),
    ]:
        reply = post(server, body)
        assert reply.is_client_error
        assert reply.json()["error"]["code"] in (code, "unsupported_parameter")
    assert peak() - before < 2**29


def test_a_client_that_stops_sending_is_told_so(server):
    with connect(server, json.dumps(BODY), sent=3) as client:
        assert client.recv(99).startswith(b"HTTP/1.1 408")


def test_a_client_that_stops_reading_loses_its_place_and_does_not_block_shutdown(server):
    """It takes every place, with a reply of many more bytes than the sockets hold. This test ends the server."""
    body = {"prompt": "a" * 127, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": True}
    with connect(server, json.dumps(body)) as client:
        client.recv(1, socket.MSG_PEEK)
        assert post(server).status_code == 429
        deadline = time.monotonic() + 120
        while post(server).status_code == 429:
            assert time.monotonic() < deadline
            time.sleep(0.2)
    with connect(server, json.dumps(body | {"stream": False})) as client:
        client.recv(1, socket.MSG_PEEK)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
