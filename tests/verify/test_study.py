"""The precision study's shortcut through transformers, and its headline figures."""

import numpy as np
import pytest

from benchmarks.precision import faults
from minimax_jax.demo import SMALL_HYBRID
from tests.support import relative_errors

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def runs():
    from benchmarks.precision import runs

    return runs


@pytest.fixture(scope="module")
def folder(runs, tmp_path_factory):
    return runs.write_hybrid(tmp_path_factory.mktemp("study"), "bfloat16")


def test_feeding_transformers_in_strides_is_decoding(runs, folder, record_property):
    tokens = runs.random_tokens(300)
    exact = runs.exact(folder, tokens).hidden
    assert relative_errors(runs.decode_in_transformers(folder, tokens, "float32").hidden, exact).max() < 1e-4
    single, strided = (
        float(
            np.median(relative_errors(runs.decode_in_transformers(folder, tokens, stride=stride).hidden, exact)[200:])
        )
        for stride in (1, 250)
    )
    record_property("error, one at a time and in strides", (float(single), float(strided)))
    assert strided == pytest.approx(single, rel=0.05)


@pytest.mark.exhaustive
def test_the_hidden_state_after_3000_tokens_beats_the_fix_proposed_for_transformers(runs, folder):
    tokens = runs.random_tokens(3000)
    errors = relative_errors(runs.decode(folder, tokens).hidden, runs.exact(folder, tokens).hidden)
    assert np.median(errors[-100:]) < 0.0039


@pytest.mark.exhaustive
def test_trained_weights_drift_only_if_the_state_is_bfloat16(runs):
    tokens = runs.chat_tokens(3000)
    exact, kept = runs.exact(SMALL_HYBRID, tokens).logits, runs.decode(SMALL_HYBRID, tokens).logits
    with faults.bfloat16_state():
        broken = runs.decode(SMALL_HYBRID, tokens).logits
    assert np.median(relative_errors(kept, exact)[-100:]) < 0.02
    assert np.median(relative_errors(broken, exact)[-100:]) > 0.1
