"""Padding to the released head shape."""

import numpy as np
import pytest

import minimax_jax
from convert import CheckpointError, open_checkpoint
from convert.padding import pad_checkpoint
from convert.restate import restate_llama
from minimax_jax.demo import SMALL_HYBRID
from tests.convert.helpers import edit_json
from tests.convert.test_restate import write_llama


@pytest.fixture
def restated(tmp_path):
    return restate_llama(write_llama(tmp_path / "llama"), tmp_path / "restated")


@pytest.mark.parametrize("name", ["restated Llama", "small hybrid"])
def test_the_logits_stay_the_same(name, restated, tmp_path):
    source = SMALL_HYBRID if name == "small hybrid" else restated
    padded = pad_checkpoint(source, tmp_path / "padded")
    before, after = (minimax_jax.load(each, dtype="float32", tensor_parallel_size=1) for each in (source, padded))
    config, tokens = after.config, np.random.RandomState(0).randint(0, 256, (1, 60))
    assert (config.head_dim, config.rotary_dim, config.hidden_size, config.expert_width) == (128, 64, 128, 128)
    np.testing.assert_allclose(after(tokens), before(tokens), atol=2e-4)


def test_only_the_rescaled_tensors_become_float32(tmp_path):
    before, after = (
        open_checkpoint(each).tensors for each in (SMALL_HYBRID, pad_checkpoint(SMALL_HYBRID, tmp_path / "p"))
    )
    changed = {name.split(".")[-2] for name in before if before[name].dtype != after[name].dtype}
    assert changed == {"input_layernorm", "post_attention_layernorm", "norm", "q_proj", "out_proj"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_qk_norm": True}, "no QK norm"),
        ({"rotary_dim": 6}, "RoPE on 6 channels"),
        ({"head_dim": 128, "rotary_dim": 128}, "RoPE on 128 channels"),
        ({"intermediate_size": 40}, "has shape"),
    ],
)
def test_what_cannot_be_padded_exactly_is_refused(restated, tmp_path, changes, message):
    edit_json(restated / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        pad_checkpoint(restated, tmp_path / "padded")
    assert not (tmp_path / "padded").exists()
