from pathlib import Path

import pytest

from tests.support import SMALL_FLAGS, greedy, run_python, small_llm

EXAMPLES = Path(__file__).parents[2] / "examples"
FLAGS = [*SMALL_FLAGS, "--temperature", "0", "--max-tokens", "12", "--ignore-eos"]


@pytest.fixture(scope="module")
def llm(checkpoint):
    return small_llm(checkpoint("m2"))


def reply(llm, *turns, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return llm.chat(messages, greedy(12))[0].outputs[0].text


def test_convert_then_generate_in_real_processes(checkpoint, llm, tmp_path):
    converted = run_python("-m", "minimax_jax", "convert", checkpoint("m2"), tmp_path / "orbax")
    assert (converted.returncode, converted.stdout) == (0, f"{tmp_path / 'orbax'}\n"), converted.stderr
    assert "100%" in converted.stderr

    generated = run_python("-m", "minimax_jax", "generate", tmp_path / "orbax", "--prompt", "Hello", *FLAGS)
    assert (generated.returncode, generated.stdout) == (0, reply(llm, "Hello") + "\n"), generated.stderr
    assert "cut off by --max-tokens" in generated.stderr

    again = run_python("-m", "minimax_jax", "convert", checkpoint("m2"), tmp_path / "orbax")
    assert (again.returncode, again.stdout) == (1, "")
    assert again.stderr.startswith("error: ")
    assert again.stderr.count("\n") == 1


def test_generate_takes_a_raw_prompt_from_stdin(checkpoint, llm, command):
    status, out, _ = command("generate", checkpoint("m2"), "--raw", "--prompt", "-", *FLAGS, stdin="\ufeffOnce")
    assert (status, out) == (0, llm.generate("Once", greedy(12))[0].outputs[0].text + "\n")


def test_chat_remembers_until_cleared(checkpoint, llm, command):
    status, out, _ = command(
        "chat", checkpoint("m2"), "--system", "S", *FLAGS, stdin="one\r\n\ntwo\n/clear\ntwo\n/exit\nx\n"
    )
    first = reply(llm, "one", system="S")
    assert (status, out) == (
        0,
        f"{first}\n{reply(llm, 'one', first, 'two', system='S')}\n{reply(llm, 'two', system='S')}\n",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "prompt is empty"),
        (["--prompt", "a", "--top-p", "2"], "top_p must be"),
        (["--prompt", "a", "--dtype", "int4"], "dtype must be one of"),
        (["--prompt", "a", "--tensor-parallel-size", "3"], "does not divide"),
        (["--prompt", "a", "--raw", "--system", "b"], "--system needs the chat template"),
        (["--prompt", "a" * 50, "--max-model-len", "20"], "max_model_len is 20"),
    ],
)
def test_a_mistake_exits_with_one_message_before_any_weight_is_read(
    checkpoint, command, monkeypatch, arguments, message
):
    monkeypatch.delattr("convert.checkpoint.Checkpoint.read")
    status, out, _ = command("generate", checkpoint("m2"), *arguments)
    assert message in status
    assert out == ""


def test_the_demo_overwrites_nothing(command, tmp_path):
    (tmp_path / "orbax").mkdir()
    status, _, _ = command("demo", "--output", tmp_path)
    assert "already exists" in status
    assert [path.name for path in tmp_path.iterdir()] == ["orbax"]


@pytest.mark.parametrize(("script", "devices"), [("jitted_generation.py", 1), ("sharded_decoding.py", 4)])
def test_the_examples_print_the_engines_text(checkpoint, script, devices):
    llm = small_llm(checkpoint("m2"), dtype="auto", tensor_parallel_size=devices)
    expected = llm.generate("Hello", greedy(24, ignore_eos=False))[0].outputs[0].text
    run = run_python(EXAMPLES / script, checkpoint("m2"), "Hello", JAX_NUM_CPU_DEVICES=str(devices))
    assert (run.returncode, run.stdout) == (0, f"'Hello' -> {expected!r}\n"), run.stderr
