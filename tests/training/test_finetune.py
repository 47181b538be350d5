"""Whole runs, and what becomes of their results."""

import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import minimax_jax
from convert import CheckpointError, check_checkpoint, convert_checkpoint, open_checkpoint
from minimax_jax import InputError, finetune
from minimax_jax.cli import training
from minimax_jax.config.training import TrainingOptions
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.training import trainable
from minimax_jax.training.run import TrainingStep
from minimax_jax.training.step import Trainer
from minimax_jax.verify.metrics import narrow_share
from tests import numpy_model, tiny
from tests.convert.helpers import assert_same_bits, read_all
from tests.support import SMALL_FLAGS, exhaustive, greedy, run_python, small_llm
from tests.training.helpers import QUICK, QUICK_FLAGS, exchange, merged, token_losses, write_adapter, write_lines

FACTS = {"Sky?": "Blue.", "Sun?": "Hot.", "Sea?": "Wet."}
TEXTS = [f"Line {number} " * (1 + number % 3) for number in range(24)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("base"), "hybrid", num_hidden_layers=2, attn_type_list=[0, 1])


@pytest.fixture
def texts(tmp_path):
    return write_lines(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])


@pytest.fixture
def facts(tmp_path):
    return write_lines(tmp_path / "facts.jsonl", [{"messages": exchange(*fact)} for fact in FACTS.items()])


def weights(folder):
    return read_all(open_checkpoint(folder))


def test_a_progress_line_gives_the_means_since_the_last(monkeypatch):
    lines, show = [], training.ProgressLines()
    monkeypatch.setattr(training, "_SECONDS_BETWEEN_LINES", 1e9)
    monkeypatch.setattr(training.logger, "info", lambda text, *values: lines.append(text % values))
    for step, (loss, speed) in enumerate([(9, 1), (3, 20), (1, 60)], 1):
        show(TrainingStep(step=step, steps=3, loss=loss, gradient_norm=1, tokens_per_second=speed, held_out_loss=None))
    assert lines == ["Step 1 of 3: loss 9.0000, 1 tokens/s", "Step 3 of 3: loss 2.0000, 30 tokens/s"]


@pytest.mark.slow
def test_three_groups_train_as_one_device_does_on_three_batches_a_step(base, texts, tmp_path):
    recipe = {"steps": 2, "full": True, "batch_tokens": 64, "dtype": "float32", "tensor_parallel_size": 1}
    alone = finetune(base, texts, tmp_path / "alone", accumulation=3, **recipe)
    grouped = finetune(base, texts, tmp_path / "grouped", data_parallel_size=3, **recipe)
    assert grouped.losses == pytest.approx(alone.losses, abs=1e-5)
    assert grouped.held_out_losses == pytest.approx(alone.held_out_losses, abs=1e-5)
    found, expected, before = map(weights, (grouped.path, alone.path, base))
    for name in expected:
        assert np.linalg.norm(found[name] - expected[name]) <= 0.01 * np.linalg.norm(expected[name] - before[name]), (
            name
        )


def test_groups_share_out_the_optimisers_state(base):
    def moments(groups):
        trainer = Trainer(minimax_jax.load(base, **QUICK, data_parallel_size=groups), TrainingOptions(full=True))
        return bytes_per_device(trainer.state.optimizer)

    assert moments(2) == pytest.approx(moments(1) / 2, rel=0.001)


@pytest.mark.exhaustive
def test_layers_are_recomputed_only_when_memory_is_short_and_it_changes_nothing(
    base, texts, tmp_path, caplog, monkeypatch
):
    caplog.set_level("INFO", "minimax_jax")
    roomy = finetune(base, texts, tmp_path / "roomy", steps=2, **QUICK)
    assert "recomputing" not in caplog.text
    monkeypatch.setattr(trainable, "host_memory", lambda: 2**23)
    assert finetune(base, texts, tmp_path / "tight", steps=2, **QUICK).losses == pytest.approx(roomy.losses, abs=1e-5)
    assert "recomputing" in caplog.text


@pytest.mark.exhaustive
def test_the_rl_example_lifts_the_held_out_reward(tmp_path):
    run = run_python(Path(__file__).parents[2] / "examples" / "rl.py", 40, tmp_path / "tuned", XLA_FLAGS=None)
    first, *_, last = map(float, re.findall(r"reward (\S+),", run.stdout))
    assert (first < 0.1, last > 0.7) == (True, True), run.stdout
    assert (
        small_llm(tmp_path / "tuned").chat([{"role": "user", "content": "3+4?"}], greedy(9))[0].outputs[0].text
        == "3+4 is 7."
    )


def test_the_command_teaches_an_fp8_model_and_other_commands_take_the_result(
    checkpoint, facts, tmp_path, command, monkeypatch
):
    # Otherwise the machine's speed decides how many steps the last line averages.
    monkeypatch.setattr(training, "_SECONDS_BETWEEN_LINES", -1)
    tuned, flags = tmp_path / "tuned", ["--steps", 40, "--learning-rate", 3e-3, "--lora-rank", 4]
    status, out, err = command(
        "finetune", checkpoint("m2-fp8"), "--data", facts, "--output", tuned, *flags, "--tensor-parallel-size", 2
    )
    assert (status, out) == (0, f"{tuned}\n")
    assert "Step 40 of 40: loss 0.0" in err
    assert "tokens/s" in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["facts.jsonl", "tuned"]
    assert np.any(weights(tuned)["layers.0.block_sparse_moe.experts.w2.lora_b"])
    assert command("chat", tuned, "--temperature", 0, *SMALL_FLAGS, stdin="Sun?\n/clear\nSea?")[1] == "Hot.\nWet.\n"
    assert command("convert", "--check", tuned)[0] == 0
    assert json.loads(command("plan", tuned, "--json")[1])["fits"]

    status, _, err = command("export", tuned, tmp_path / "hf")
    assert "turns the quantized weights into bfloat16, so the model grows from" in err
    assert command("generate", tmp_path / "hf", "--prompt", "Sky?", "--temperature", 0, *SMALL_FLAGS)[1] == "Blue.\n"


@pytest.mark.slow
def test_lora_learns_on_nvfp4_experts_and_sparse_attention(checkpoint, texts, tmp_path):
    result = finetune(checkpoint("m3-nvfp4"), texts, tmp_path / "tuned", steps=10, tensor_parallel_size=2)
    assert result.held_out_losses[10] < result.held_out_losses[0] - 1
    assert all(np.any(values) for name, values in weights(result.path).items() if "lora_b" in name)


def test_full_training_reports_true_losses_and_keeps_the_routers_bias(checkpoint, texts, tmp_path):
    source, apart, seen = checkpoint("m2"), write_lines(tmp_path / "apart.jsonl", [{"text": "Line 99"}]), []
    options = {"steps": 10, "learning_rate": 3e-3, "eval_data": apart, "save_every": 4, "progress": seen.append}
    result = finetune(source, texts, tmp_path / "tuned", full=True, dtype="float32", tensor_parallel_size=4, **options)
    first, held_out = numpy_model.read(source), [*b"Line 99", tiny.STOP_TOKEN]
    assert result.held_out_losses[0] == pytest.approx(token_losses(first, held_out).mean(), rel=1e-5)
    assert list(result.held_out_losses) == [0, 4, 8, 10]
    assert [step.loss for step in seen] == result.losses
    assert result.losses[-1] < result.losses[0] / 2

    before, after = weights(source), weights(result.path)
    assert {each.dtype.name for each in after.values()} == {"float32"}
    assert all(np.array_equal(before[name], after[name]) == ("bias" in name) for name in before)
    stored = minimax_jax.loss(minimax_jax.load(result.path, tensor_parallel_size=1), [held_out])
    assert stored == pytest.approx(result.held_out_losses[10], rel=1e-5)


def test_full_training_in_bfloat16_saves_the_model_that_it_measured(base, texts, tmp_path):
    """Routers and norms are float32 in any model, so they must not be rounded to the dtype that they came in."""
    saved = weights(finetune(base, texts, tmp_path / "tuned", full=True, steps=2, tensor_parallel_size=1).path)
    wide = {name for name in saved if name.endswith(("norm.weight", ".gate.weight"))}
    assert {name for name in saved if saved[name].dtype == np.float32} == wide
    assert all(narrow_share(saved[name]) < 0.05 for name in wide)


@pytest.mark.parametrize("run", ['{"model": "mine", "data": "mine"}', ""])
def test_a_folder_of_the_users_with_the_name_of_a_runs_is_left_alone(base, texts, tmp_path, run):
    files = {"run.json": run, "notes.txt": "precious"}
    (folder := tmp_path / "out.training").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    with pytest.raises(InputError, match="something else is there"):
        finetune(base, texts, tmp_path / "out", **QUICK)
    assert {path.name: path.read_text() for path in folder.iterdir()} == files


def test_accumulated_batches_count_as_one_and_a_step_is_adamws(base, tmp_path):
    """The two examples differ in length, so a mean of the batches' means would differ. Adam's first step is a sign."""
    data, found = write_lines(tmp_path / "data.jsonl", [{"text": "a" * 20}, {"text": "Hello" * 6}]), []
    options = {"steps": 1, "learning_rate": 0.01, "lora_rank": 2, "progress": found.append, **QUICK}
    finetune(base, data, tmp_path / "one", batch_tokens=52, **options)
    finetune(base, data, tmp_path / "two", batch_tokens=31, accumulation=2, **options)
    each = [token_losses(numpy_model.read(base), [*text, tiny.STOP_TOKEN]) for text in (b"a" * 20, b"Hello" * 6)]
    assert [step.loss for step in found] == pytest.approx([np.concatenate(each).mean()] * 2, rel=1e-5)
    assert found[0].gradient_norm == pytest.approx(found[1].gradient_norm, rel=1e-5)
    assert np.median(np.abs(weights(tmp_path / "two")["layers.1.self_attn.o_proj.lora_b"])) == pytest.approx(0.01, 1e-3)


def test_the_load_balancing_loss_evens_out_the_routing(checkpoint, texts, tmp_path):
    from minimax_jax.model.batch import Batch
    from minimax_jax.training.objective import losses

    def imbalance(folder):
        tokens = np.array([list("".join(TEXTS).encode())], np.int32)
        return losses(minimax_jax.load(folder, **QUICK), Batch.whole(tokens), tokens[0] > 0).imbalance

    source, options = (
        tiny.write_checkpoint(tmp_path / "m2", "m2", num_hidden_layers=1),
        {"learning_rate": 0.01, **QUICK},
    )
    without, balanced = (
        imbalance(finetune(source, texts, tmp_path / f"{it}", full=True, steps=20, load_balancing=it, **options).path)
        for it in (0, 10)
    )
    assert balanced < 1.02 < without


KILLED = """
import os, signal, sys
from minimax_jax import finetune
progress = lambda step: step.step == 5 and os.kill(os.getpid(), signal.SIGKILL)
finetune(*sys.argv[1:4], progress=progress, **eval(sys.argv[4]))
"""


@pytest.mark.parametrize("full", [False, *exhaustive(True)])
def test_a_killed_run_resumes_to_the_same_weights(base, texts, tmp_path, full):
    options = {"steps": 8, "save_every": 3, "batch_tokens": 64, "accumulation": 2, "learning_rate": 0.01, "full": full}
    options, output, seen = options | {"tensor_parallel_size": 2}, tmp_path / "resumed", []
    unbroken = finetune(base, texts, tmp_path / "unbroken", **options)
    assert run_python("-c", KILLED, base, texts, output, options).returncode == -signal.SIGKILL
    assert not output.exists()

    with pytest.raises(InputError, match="its steps was 8 and is now 9"):
        finetune(base, texts, output, **options | {"steps": 9})
    with pytest.raises(InputError, match="its data has changed"):
        finetune(base, write_lines(tmp_path / "other.jsonl", [{"text": "Hi"}]), output, **options)
    (notes := tmp_path / "resumed.training" / "notes.txt").write_text("precious")
    resumed = finetune(base, texts, output, **options, progress=seen.append)
    assert list(notes.parent.iterdir()) == [notes]
    assert [step.step for step in seen] == [4, 5, 6, 7, 8]
    assert (resumed.losses, resumed.held_out_losses) == (unbroken.losses, unbroken.held_out_losses)
    assert_same_bits(weights(output), weights(unbroken.path))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", 0], "steps must be"),
        (["--learning-rate", "nan"], "learning_rate must be a number above 0"),
        (["--full", "--lora-rank", 4], "Give one of the two"),
        (["--load-balancing", 1], "only with full"),
        (["--held-out", 0.99], "leaves none"),
        (["--warmup-steps", 100], "leaves none of the 100 steps"),
        (["--batch-tokens", 8], "line 2: It has 15 tokens, but batch_tokens is 8"),
        (["--dtype", "float16"], "underflow"),
        (["--eval-data", "absent.jsonl"], "no file absent.jsonl"),
        (["--output", "."], "already exists"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(base, texts, tmp_path, command, flags, message):
    assert message in command("finetune", base, "--data", texts, "--output", tmp_path / "out", *QUICK_FLAGS, *flags)[0]
    assert list(tmp_path.iterdir()) == [texts]


def test_an_adapter_decodes_as_the_merged_equations_do_and_trains_on(base, texts, tmp_path):
    adapter, factors = write_adapter(base, tmp_path / "adapter")
    tokens = [*b"Line 99", tiny.STOP_TOKEN]
    expected = numpy_model.logits(*merged(base, factors), tokens)
    assert np.abs(expected - numpy_model.logits(*numpy_model.read(base), tokens)).max() > 0.1
    llm = small_llm(adapter, tensor_parallel_size=8)
    for chunk in (None, 1):
        np.testing.assert_allclose(llm.logits(tokens, chunk), expected, atol=1e-4)

    with pytest.raises(InputError, match="has an adapter of rank 4"):
        finetune(adapter, texts, tmp_path / "further", lora_rank=8)
    apart = write_lines(tmp_path / "apart.jsonl", [{"text": "Line 99"}])
    further = finetune(adapter, texts, tmp_path / "further", steps=1, eval_data=apart, **QUICK)
    assert further.held_out_losses[0] == pytest.approx(token_losses(merged(base, factors), tokens).mean(), rel=1e-5)
    shutil.rmtree(adapter)
    check_checkpoint(further.path)


def test_an_adapter_finds_its_base_after_a_move_and_refuses_another(base, tmp_path):
    home, moved = tmp_path / "home", tmp_path / "moved"
    expected = weights(write_adapter(shutil.copytree(base, home / "base"), home / "adapter")[0])
    assert_same_bits(weights(shutil.copytree(home / "adapter", tmp_path / "alone")), expected)
    home.rename(moved)
    assert_same_bits(weights(moved / "adapter"), expected)
    with pytest.raises(CheckpointError, match="its base model cannot be used"):
        open_checkpoint(tmp_path / "alone")

    convert_checkpoint(base, home / "base")
    assert_same_bits(weights(tmp_path / "alone"), expected)
    shutil.rmtree(home / "base")
    change = {"edit": lambda tensors: tensors["model.norm.weight"].fill(1), "attn_type_list": [0, 1]}
    tiny.write_checkpoint(home / "base", "hybrid", num_hidden_layers=2, **change)
    with pytest.raises(CheckpointError, match="has other weights"):
        open_checkpoint(tmp_path / "alone")
