"""Processes of two CPU devices each, on loopback."""

import functools
import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from convert import convert_checkpoint, open_checkpoint
from minimax_jax import LLM, InputError, SamplingParams, finetune
from tests import bucket, tiny_drafts, tiny_vision
from tests.convert.helpers import read_all
from tests.distributed.worker import use
from tests.support import exhaustive, small_llm
from tests.training.helpers import write_lines

PATIENCE = 300


@pytest.fixture
def coordinator():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def start():
    started = []

    def start(*arguments, **environment):
        command, pipe = [sys.executable, "-m", "tests.distributed.worker", *map(str, arguments)], subprocess.PIPE
        variables = {name: value for name, value in (os.environ | environment).items() if value}
        variables["JAX_NUM_CPU_DEVICES"] = "2"
        started.append(subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, stderr=pipe, errors="replace"))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def generate(start, coordinator, checkpoint):
    def generate(process_id, *flags):
        place = ["--coordinator", coordinator, "--num-processes", 2, "--process-id", process_id]
        return start("command", "generate", checkpoint("m2"), "--dtype", "float32", *place, *flags)

    return generate


def finish(process):
    out, err = process.communicate(timeout=PATIENCE)
    return process.returncode, out, err


@pytest.mark.slow
@pytest.mark.parametrize(("name", "orbax"), [("m2-fp8", True), *exhaustive(("hybrid", False), ("m3", False))])
def test_two_processes_generate_what_one_device_does_and_compile_it_once(
    checkpoint, start, coordinator, tmp_path, name, orbax
):
    folder = convert_checkpoint(checkpoint(name), tmp_path / "orbax") if orbax else checkpoint(name)
    place = {"coordinator": coordinator, "num_processes": 2}

    def both(*names):
        """With the default cache, in folders that the processes do not share."""
        unset = dict.fromkeys(["JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"])
        return [
            start(
                "script", folder, json.dumps(place | {"process_id": each}), XDG_CACHE_HOME=str(tmp_path / name), **unset
            )
            for each, name in enumerate(names)
        ]

    def outputs(processes):
        results = [finish(process) for process in processes]
        assert [code for code, _, _ in results] == [0, 0], results
        return [json.loads(out.splitlines()[-1]) for _, out, _ in results]

    processes = both("first", "second")
    alone = small_llm(folder)
    expected, whole = (
        use(alone),
        sum(weight.nbytes for weight in jax.tree.leaves(alone._engine.runner.programs.weights)),
    )

    leader, follower = outputs(processes)
    assert leader["tokens"] == expected["tokens"]
    np.testing.assert_allclose(leader["logits"], expected["logits"], atol=1e-4)
    assert "Call follow() here" in follower["refusal"]
    # Half, and the small weights that every device has.
    assert leader["bytes"] == follower["bytes"] < 0.6 * whole

    again = outputs(both("first", "new"))
    assert again[0]["tokens"] == expected["tokens"]
    assert [(each["compiled"], each["hits"] > 5) for each in again] == [(0, True)] * 2
    assert follower["compiled"] > 5


@pytest.mark.slow
def test_two_processes_as_two_groups_each_read_their_own_experts_from_a_bucket(
    checkpoint, start, coordinator, tmp_path
):
    folder = convert_checkpoint(checkpoint("m2"), tmp_path / "bucket" / "m2")
    options = {"coordinator": coordinator, "num_processes": 2, "data_parallel_size": 2}
    with bucket.serving(folder.parent) as (first, log), bucket.serving(folder.parent) as (second, other_log):
        processes = [
            start("script", url, json.dumps(options | {"process_id": at}), XDG_CACHE_HOME=str(tmp_path), **variables)
            for at, (url, variables) in enumerate([("s3://models/m2", first), ("gs://models/m2", second)])
        ]
        expected, results = use(small_llm(folder)), [finish(process) for process in processes]
    assert [code for code, _, _ in results] == [0, 0], results
    leader = json.loads(results[0][1].splitlines()[-1])
    assert (leader["tokens"], leader["best"]) == (expected["tokens"], expected["best"])
    np.testing.assert_allclose(leader["logits"], expected["logits"], atol=1e-4)
    experts = sum(path.stat().st_size for path in folder.glob("state/*.experts.*/c.*"))
    for each in (log, other_log):
        assert 0.5 <= sum(size for key, size, _ in each if ".experts." in key and "/c." in key) / experts < 0.52


@pytest.mark.slow
def test_two_processes_resume_a_killed_run_and_end_as_one_device_does(checkpoint, start, coordinator, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", [{"text": f"Line {number} " * 3} for number in range(24)])
    recipe = {"steps": 12, "save_every": 2, "batch_tokens": 64, "lora_rank": 2, "dtype": "float32"}
    given = recipe | {"data_parallel_size": 2, "coordinator": coordinator, "num_processes": 2}

    def both(pause_at):
        arguments = "finetune", checkpoint("m2"), data, tmp_path / "tuned", pause_at
        return [start(*arguments, json.dumps(given | {"process_id": each})) for each in (0, 1)]

    processes = both(5)
    alone = finetune(checkpoint("m2"), data, tmp_path / "alone", **recipe, accumulation=2, tensor_parallel_size=1)
    assert "paused\n" in iter(processes[1].stdout.readline, ""), finish(processes[1])
    processes[1].kill()
    assert "process 1 has died" in finish(processes[0])[2]

    results = [finish(process) for process in both(0)]
    assert [code for code, _, _ in results] == [0, 0], results
    found = json.loads(results[0][1].splitlines()[-1])
    assert found["steps"] == list(range(5, 13))
    assert found["losses"] == pytest.approx(alone.losses, abs=1e-5)
    ours, expected = (read_all(open_checkpoint(tmp_path / name)) for name in ("tuned", "alone"))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), ours, expected)
    assert not (tmp_path / "tuned.training").exists()


def test_the_command_prints_the_reply_in_process_0_alone(generate, checkpoint):
    processes = [generate(0, "--prompt", "Hi", "--raw", "--max-tokens", 8, "--temperature", 0), generate(1)]
    llm = small_llm(checkpoint("m2"))
    expected = llm.generate("Hi", SamplingParams(temperature=0, max_tokens=8))
    (code, out, err), (their_code, their_out, their_err) = map(finish, processes)
    assert (code, their_code) == (0, 0), (err, their_err)
    assert (out, their_out) == (expected[0].outputs[0].text + "\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_dies_the_other_exits_with_a_message(generate, victim):
    endless = ["--prompt", "Hi", "--max-tokens", 10**6, "--ignore-eos"]
    processes = [generate(0, *endless), generate(1)]
    assert processes[0].stdout.read(1), finish(processes[0])
    processes[victim].kill()
    code, _, err = finish(processes[1 - victim])
    assert code != 0
    assert f"error: Process {1 - victim} is stopping, because process {victim} has died." in err
    assert "Traceback" not in err


def test_processes_that_disagree_both_say_on_what(generate):
    processes = [generate(0, "--prompt", "Hi"), generate(1, "--max-model-len", 99)]
    for code, _, err in map(finish, processes):
        assert code != 0
        assert "max_model_len is None in process 0, but 99 in process 1" in err


def test_an_error_while_one_loads_reaches_the_other(generate):
    processes = [generate(0, "--prompt", "Hi" * 99, "--max-model-len", 99), generate(1, "--max-model-len", 99)]
    (code, _, _), (their_code, _, their_err) = map(finish, processes)
    assert 0 not in (code, their_code)
    assert "because process 0 failed (ContextLengthError" in their_err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_processes": 2}, "Give coordinator and process_id too"),
        ({"coordinator": "127.0.0.1", "num_processes": 2, "process_id": 0}, "must be HOST:PORT"),
        ({"coordinator": "127.0.0.1:1", "num_processes": 2, "process_id": 2}, "count up to 1"),
        ({"coordinator": "127.0.0.1:1", "num_processes": 2, "process_id": 0}, "JAX has already started"),
    ],
)
def test_bad_settings_are_refused(checkpoint, options, message):
    jax.devices()
    with pytest.raises(InputError, match=message):
        LLM(checkpoint("m2"), **options)


def test_a_port_in_use_is_named(generate, coordinator):
    with socket.create_server(("127.0.0.1", int(coordinator.split(":")[1]))):
        code, _, err = finish(generate(0, "--prompt", "Hi"))
    assert code == 1
    assert f"cannot listen at {coordinator}" in err


def test_a_process_alone_has_none_to_follow(checkpoint):
    with pytest.raises(InputError, match="This one takes the requests"):
        small_llm(checkpoint("m2")).follow()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_processes_speculate(checkpoint, start, coordinator, tmp_path):
    drafting = {"method": "eagle3", "model": str(tiny_drafts.write_draft(tmp_path, "eagle3"))}
    options = {"coordinator": coordinator, "num_processes": 2, "speculative_config": drafting}
    processes = [start("script", checkpoint("hybrid"), json.dumps(options | {"process_id": each})) for each in (0, 1)]
    expected, results = use(small_llm(checkpoint("hybrid"))), list(map(finish, processes))
    assert [code for code, _, _ in results] == [0, 0], results
    leader = json.loads(results[0][1].splitlines()[-1])
    assert leader["tokens"] == expected["tokens"]
    assert leader["drafts"] > 0


@pytest.mark.exhaustive
def test_two_processes_see_what_one_sees(start, coordinator, command, tmp_path):
    tiny_vision.picture(308, 252).save(path := tmp_path / "picture.png")
    words = "generate", tiny_vision.write_checkpoint(tmp_path / "model"), "--dtype", "float32", "--max-model-len", 256
    words += "--max-num-batched-tokens", 64, "--image", path, "--prompt", "Hi", "--temperature", 0, "--max-tokens", 8
    place = "--coordinator", coordinator, "--num-processes", 2, "--process-id"
    first, second = map(finish, [start("command", *words, *place, number) for number in range(2)])
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    assert first[1].endswith(command(*words, "--tensor-parallel-size", 1)[1])
