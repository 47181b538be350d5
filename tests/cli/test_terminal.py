"""The command as a person at a terminal meets it."""

import io
import logging
import re
import sys

import pytest
import typer
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from minimax_jax import cli
from minimax_jax.cli import generation


def test_chat_has_editing_history_pasting_and_help_and_survives_ctrl_c(monkeypatch, caplog):
    asked = []
    monkeypatch.setattr(
        generation, "show_reply", lambda llm, messages, params: asked.append(messages) or {"role": "assistant"}
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    left, paste, alt_enter = "\x1b[D", "\x1b[200~one\r\ntwo\x1b[201~", "\x1b\r"
    with create_pipe_input() as keys, create_app_session(keys), caplog.at_level(logging.INFO, "minimax_jax"):
        keys.send_text(f"ac{left}b\rdropped\x03{paste}\r/help\rx{alt_enter}y\r\x04")
        generation.converse(None, None, [])
    assert [message["content"] for message in asked[-1][::2]] == ["abc", "one\ntwo", "x\ny"]
    assert "Alt-Enter" in caplog.text


@pytest.mark.parametrize("name", typer.main.get_command(cli.make_app()).commands)
def test_help_shows_every_flag_whole_in_80_columns(command, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    _, out, _ = command(name, "--help")
    flags = {
        flag
        for each in typer.main.get_command(cli.make_app()).commands[name].params
        for flag in each.opts
        if flag[0] == "-"
    }
    assert flags <= set(re.findall(r"--[\w-]+", out))
    assert max(map(len, out.splitlines())) <= 80
    assert not re.search(r"…|\w\.\.\.", out + command("--help")[1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tool-call-parser", "minimax_m3"], "minimax_m3 reads M3's replies, but"),
        (["--reasoning-parser", "qwen3"], "reasoning_parser must be one of"),
        (["--quantization", "gguf"], "quantization must be one of"),
        (["--default-chat-template-kwargs", '{"colour": 1}'], "no setting of this template"),
    ],
)
def test_vllms_flags_that_cannot_be_honoured_are_refused_before_loading(
    command, checkpoint, monkeypatch, flags, message
):
    monkeypatch.delattr("convert.checkpoint.Checkpoint.read")
    monkeypatch.setattr("minimax_jax.server.serving.serve", lambda load, *_: load())
    assert message in command("serve", "--model", checkpoint("m2"), "--max_model_len", 99, "--port", 0, *flags)[0]
