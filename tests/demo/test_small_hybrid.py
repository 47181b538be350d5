"""The trained model in the package, and the script that made it."""

import pytest

from convert import open_checkpoint
from minimax_jax.demo import SMALL_HYBRID
from scripts.small_hybrid import scoring, text, training
from tests.support import small_llm


def test_it_is_small_and_has_m1s_layers():
    assert sum(file.stat().st_size for file in SMALL_HYBRID.iterdir()) < 3e6
    assert open_checkpoint(SMALL_HYBRID).config.mixers == ("lightning",) * 7 + ("softmax",)


def test_it_recalls_what_it_was_told_a_story_ago():
    """A guess among the six digits that it was told would be right about one time in four."""
    llm = small_llm(SMALL_HYBRID, dtype="auto")
    assert scoring.recall_accuracy(llm, 30, text.MOST_FACTS, distracted=True) > 0.8


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_script_trains_from_scratch_to_a_model_like_it(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "STAGES", [(text.chat, 100, {"steps": 20, "learning_rate": 3e-3})])
    training.train(tmp_path / "new")
    assert open_checkpoint(tmp_path / "new").tensors == open_checkpoint(SMALL_HYBRID).tensors
    assert scoring.held_out_loss(small_llm(tmp_path / "new"), 10) < 4
