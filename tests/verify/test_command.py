"""What the command prints, writes and refuses."""

import importlib.util
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks.precision.costs import frozen_heads
from convert.checkpoint import Checkpoint
from convert.config.dialects import parse_config
from minimax_jax import InputError
from minimax_jax.cli import make_app
from minimax_jax.tokenizer import Tokenizer
from minimax_jax.verify.text import default_length, make_tokens
from pallas_kernels.native import library
from tests import tiny

ROWS = [
    "prefill",
    "decode",
    "drift",
    "layers",
    "routing",
    "blocks",
    "decay",
    "state",
    "router",
    "logits",
    "cache",
    "pallas",
    "sharding",
    "transformers",
]


def command(folder, *flags):
    arguments = ["verify", folder, "--tensor-parallel-size", 1, *flags]
    return CliRunner().invoke(make_app(), list(map(str, arguments)), catch_exceptions=False)


def test_it_prints_a_verdict_for_each_row_and_draws_a_plot(hybrid, tmp_path):
    (tmp_path / "text").write_text("\ufeffForty bytes of text, each of them a token"[:41], encoding="utf-8")
    result = command(hybrid, "--text", tmp_path / "text", "--plot", tmp_path / "errors.png")
    assert result.exit_code == 0, result.output
    assert "40 tokens in bfloat16" in result.stdout
    verdicts = [line.split()[:2] for line in result.stdout.splitlines()[-len(ROWS) :]]
    assert verdicts == [
        [name, "skip" if name in ("blocks", *ROWS[-2 if library.available() else -3 :]) else "pass"] for name in ROWS
    ]
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_a_checkpoint_that_overflows_float16_fails_and_still_reports(tmp_path):
    def overflow(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"] *= 60_000

    folder = tiny.write_checkpoint(tmp_path, "m2", edit=overflow, num_hidden_layers=1)
    result = command(folder, "--dtype", "float16", "--tokens", 16, "--json", "--plot", tmp_path / "errors.png")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], list(report["checks"])) == (1, False, ROWS)
    assert "Failed: prefill, decode" in result.stderr
    assert "not finite" in report["checks"]["decode"]["finding"]
    assert report["checks"]["layers"]["first"] == 0
    assert len(report["by_position"]["decode"]["kl"]) == len(report["positions"]) == 16


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens 3", "--tokens must be an integer of at least 16"),
        ("--layers 0", "--layers must be an integer of at least 1"),
        ("--layers 4", "has only 3"),
        ("--tokens 300 --max-model-len 200", "300 tokens, but max_model_len is 200"),
        ("--tokens 300 --kv-cache-memory-bytes 20000", "A context of 300 tokens needs"),
        ("--text {tmp}/short --tokens 100", "has 20 tokens, and 100 are needed"),
        ("--text {tmp}/empty", "has 0 tokens, and 16 are needed"),
        ("--text {tmp}/binary", "not UTF-8"),
        ("--against vllm", "must be one of transformers"),
        ("--against transformers --load-format dummy", "own weights"),
        ("--plot {tmp}/errors.pdf", "must end in .png"),
        ("--plot {tmp}/absent/errors.png", "cannot write"),
        ("--fp8-activations", "needs weights in FP8 blocks"),
    ],
)
def test_bad_input_is_refused_before_any_weight_is_read(hybrid, tmp_path, flags, message):
    for name, contents in {"short": b"x" * 20, "empty": b"", "binary": b"\xff\xfe"}.items():
        (tmp_path / name).write_bytes(contents)
    with mock.patch.object(Checkpoint, "read", side_effect=AssertionError), pytest.raises(InputError, match=message):
        command(hybrid, *flags.format(tmp=tmp_path).split())


@pytest.mark.parametrize(
    ("package", "flags"), [("torch", ("--against", "transformers")), ("matplotlib", ("--plot", "errors.png"))]
)
def test_a_missing_package_is_named(hybrid, monkeypatch, package, flags):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == package else find(name, *rest))
    with pytest.raises(InputError, match=f"needs {package}"):
        command(hybrid, *flags)


@pytest.mark.live
def test_a_model_that_transformers_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match="postnorm off"):
        command(tiny.write_checkpoint(tmp_path, "hybrid", postnorm=False), "--against", "transformers")


def test_a_model_too_large_for_float32_is_pointed_to_layers(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.M1))
    with pytest.raises(InputError, match=r"its 80 layers take .* with --layers"):
        command(tmp_path, "--load-format", "dummy")


def test_it_takes_no_flags_for_several_hosts(hybrid):
    assert command(hybrid, "--num-processes", 2).exit_code == 2


def test_the_default_text_is_long_enough_and_passes_the_sparse_budget(hybrid, tmp_path):
    config = parse_config(tiny.make_config("hybrid"))
    tokenizer = Tokenizer.find(hybrid)
    text = tokenizer.decode(make_tokens(config, tokenizer, None, 20_000))
    assert len(text) == 20_000
    assert len(set(text.split(". "))) > 200

    released = {"sparse_topk_blocks": 16, "sparse_block_size": 128}
    sparse = tiny.make_config("m3")["text_config"]["sparse_attention_config"] | released
    assert default_length(parse_config(tiny.make_config("m3", sparse_attention_config=sparse))) == 4096


def test_a_checkpoint_with_no_tokenizer_gets_random_ids_and_refuses_a_text(hybrid, tmp_path):
    assert len(np.unique(make_tokens(parse_config(tiny.make_config("hybrid")), None, None, None))) > 250
    folder = shutil.copytree(hybrid, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(InputError, match="needs a tokenizer"):
        command(folder, "--text", folder / "config.json")


def test_the_count_of_released_heads_that_bfloat16_would_freeze():
    assert frozen_heads() == (403, 388, 4480)
