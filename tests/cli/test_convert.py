"""The flags of `minimax-jax convert`, and its progress."""

import itertools
import re

import pytest
from typer.testing import CliRunner

from convert import CheckpointError, open_checkpoint
from minimax_jax import InputError
from minimax_jax.cli import conversion, make_app
from tests.convert.helpers import flip_bit


def run(*arguments, **environment):
    return CliRunner().invoke(make_app(), ["convert", *map(str, arguments)], env=environment, catch_exceptions=False)


def test_dry_run_quantize_and_check(source, tmp_path):
    out = tmp_path / "new" / "out"
    plain, quantized = (run(source, out, "--dry-run", *more).stdout for more in ([], ["--quantize", "fp8"]))
    assert "37 tensors" in plain
    assert ("in 16 arrays" in plain, "in 23 arrays" in quantized) == (True, True)
    assert list(tmp_path.iterdir()) == [source]

    assert run(source, out, "--quantize", "fp8").stdout == f"{out}\n"
    assert open_checkpoint(out).config.quantization.schemes[0].block == (128, 128)
    assert run("--check", out).stdout == f"{out} is intact.\n"
    flip_bit(out / "state/lm_head.weight/c.0.0", 100)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight"):
        run("--check", out)


@pytest.mark.parametrize("arguments", ["a", "--check a b", "--check a --dry-run", "--check a --quantize fp8"])
def test_no_argument_is_ignored_or_guessed(arguments):
    with pytest.raises(InputError, match="DESTINATION"):
        run(*arguments.split())


def test_a_log_gets_bytes_rate_and_time_left_without_counting_resumed_bytes(monkeypatch, capsys):
    clock = itertools.count(100, 20)
    with monkeypatch.context() as patch, conversion._showing("Converting") as report:
        patch.setattr(conversion, "monotonic", lambda: next(clock))
        for gigabytes in (450, 470, 490, 900):
            report(gigabytes * 10**9, 900 * 10**9)
    assert capsys.readouterr().err.splitlines() == [
        "Converting: 50%, 450.0 GB of 900.0 GB",
        "Converting: 54%, 490.0 GB of 900.0 GB, 1.0 GB/s, 0:06:50 left",
        "Converting: 100%, 900.0 GB of 900.0 GB, 7.5 GB/s, 0:00:00 left",
    ]


def test_a_terminal_gets_a_bar(source, tmp_path):
    shown = run(source, tmp_path / "out", TTY_COMPATIBLE="1", TERM="xterm", COLUMNS="120").stderr
    assert re.search(r"Converting.*━.*([\d.]+)/\1 kB.*B/s.*0:00:00", shown)
