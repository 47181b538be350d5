"""Starting, stopping and failing, each in a server of its own."""

import signal
import socket

import openai
import pytest

from benchmarks.serving import load
from tests.server.conftest import client_of, running
from tests.server.test_api import GREEDY, say
from tests.support import greedy, small_llm


def test_it_is_ready_only_once_warm_and_sigterm_lets_requests_finish(folder):
    with running(folder) as server, client_of(server) as client:
        assert server.get("/health").status_code == 503
        with pytest.raises(openai.InternalServerError, match="still loading"):
            client.completions.create(model="tiny", prompt="a")
        server.wait_until_ready()
        stream = client.completions.create(prompt="a", n=6, stream=True, max_tokens=99, **say("x" * 40, pause=0.01))
        first = next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].text for chunk in [first, *stream]) == "x" * 240
        assert server.process.wait(60) == 0


def test_an_engine_failure_reaches_every_request_and_the_health_check(folder):
    with running(folder) as server, client_of(server) as client:
        server.wait_until_ready()
        bystander = client.completions.create(prompt="a", stream=True, max_tokens=500, **say("x" * 500, pause=0.1))
        next(bystander)
        with pytest.raises(openai.InternalServerError, match="The device is lost"):
            client.completions.create(prompt="a", **say("x", crash=True))
        with pytest.raises(openai.APIError, match="The device is lost"):
            list(bystander)
        with pytest.raises(openai.InternalServerError, match="Restart the server"):
            client.completions.create(model="tiny", prompt="a")
        health = server.get("/health")
        assert (health.status_code, health.json()["error"]["code"]) == (503, "engine_failed")
        server.process.terminate()
        assert server.process.wait(60) == 1


def test_a_busy_port_is_refused_before_any_weight_is_read(folder, command, monkeypatch):
    monkeypatch.delattr("convert.checkpoint.Checkpoint.read")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen at 127.0.0.1" in command("serve", folder, "--port", taken.getsockname()[1])[0]


@pytest.mark.slow
def test_a_small_load_run(folder):
    requests = load.make_requests(100, shared=130, seed=0)
    with running(folder, module="minimax_jax") as server:
        run = load.drive(server.wait_until_ready(), requests, concurrency=32)
    assert load.faults(run, requests, small_llm(folder)) == []
    assert run.metrics["cached_tokens_total"] > 0


@pytest.mark.slow
def test_two_hosts_serve_what_one_device_gives_and_stop_together(folder, monkeypatch):
    expected = small_llm(folder).generate("Once " * 30, greedy(9))[0].outputs[0].text
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-processes", 2]
    flags += ["--tensor-parallel-size", 2, "--max-num-seqs", 1, "--max-num-batched-tokens", 32]
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    with running(folder, *flags, "--process-id", 0) as server, running(folder, *flags, "--process-id", 1) as follower:
        with client_of(server.wait_until_ready()) as client:
            replies = [client.completions.create(prompt="Once " * 30, max_tokens=9, **GREEDY) for _ in range(2)]
            assert [reply.choices[0].text for reply in replies] == [expected] * 2
            assert replies[1].usage.prompt_tokens_details.cached_tokens == 128
            stream = client.completions.create(prompt="a", stream=True, max_tokens=99, **say("x" * 40, pause=0.02))
            follower.process.terminate(), server.process.terminate()
            assert "".join(chunk.choices[0].text for chunk in stream) == "x" * 40
        assert (server.process.wait(60), follower.process.wait(60)) == (0, 0)
