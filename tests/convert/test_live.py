"""The reference values, and the files that transformers writes, checked against transformers itself."""

import numpy as np
import pytest

from convert import open_checkpoint
from tests import tiny
from tests.convert.helpers import read_all, stored_tensors
from tests.shared import shared

pytestmark = pytest.mark.live


@pytest.fixture
def reference():
    pytest.importorskip("torch")
    from minimax_jax.verify import transformers_model

    return transformers_model


@pytest.mark.parametrize("name", tiny.MODELS)
def test_the_committed_logits_are_current(reference, name, tmp_path):
    tokens, logits = tiny.reference(name)
    np.testing.assert_allclose(reference.logits(tiny.write_checkpoint(tmp_path, name), tokens), logits, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "m1",
        "text01-hf",
        "m2-fp8",
        "m3",
        "m3-mxfp8",
        "m3.1-nvfp4",
        "m3-mxfp8-head128",
        "m2-awq",
        "m2-modelopt",
        "m3-int4",
    ],
)
def test_the_mended_reference_reproduces_the_samples(reference, name):
    folder = shared(f"samples/{name}")
    with np.load(folder / "expected.npz") as expected:
        np.testing.assert_allclose(reference.logits(folder, expected["tokens"]), expected["logits"], atol=1e-4)


@pytest.mark.parametrize("name", ["hybrid-hf", "m2", "m3"])
def test_a_checkpoint_saved_again_by_transformers_is_the_same_model(reference, name, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", name)
    reference.load_model(source).save_pretrained(tmp_path / "saved")
    saved = open_checkpoint(tmp_path / "saved")
    assert saved.config == open_checkpoint(source).config
    tensors, expected = read_all(saved), stored_tensors(name)
    assert tensors.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(tensors[key], values.astype(np.float32), err_msg=key)
