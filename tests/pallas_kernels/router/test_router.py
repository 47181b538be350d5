"""Both versions of the router, against float64."""

import jax
import numpy as np
import pytest

from pallas_kernels.router import choose_experts
from tests.pallas_kernels.forms import every_version, running


def draw(tokens, hidden, experts):
    rng = np.random.default_rng(0)
    return np.float32(rng.normal(size=(tokens, hidden))), np.float32(rng.normal(size=(experts, hidden)) / hidden**0.5)


def by_sorting(x, weight, bias, count, scoring):
    logits = np.float64(x) @ np.float64(weight).T
    scores = np.exp(logits) / (np.exp(logits).sum(1, keepdims=True) if scoring == "softmax" else 1 + np.exp(logits))
    chosen = np.argsort(-(scores + (0 if bias is None else bias)), kind="stable")[:, :count]
    picked = np.take_along_axis(scores, chosen, 1)
    return chosen, picked / picked.sum(1, keepdims=True)


@every_version
@pytest.mark.parametrize(("hidden", "experts", "count", "scoring"), [(768, 256, 8, "sigmoid"), (40, 32, 2, "softmax")])
def test_choices_and_weights(kernels, hidden, experts, count, scoring):
    x, weight = draw(4, hidden, experts)
    x[1] = 0  # Every score ties.
    bias = np.float32(8 + np.arange(experts) % 5 / 8) if scoring == "sigmoid" else None
    with running(kernels):
        numbering = {"first": 8, "live": np.array([1, 1, 0, 1], bool), "kernels": kernels}
        chosen, weights = jax.device_get(choose_experts(x, weight, bias, count, scoring, **numbering))
    expected, expected_weights = by_sorting(x, weight, bias, count, scoring)
    expected[2] = 7
    np.testing.assert_array_equal(chosen, expected - 8)
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-5)


@every_version
def test_the_gradient_matches_finite_differences(kernels):
    (x, weight), d_out = draw(2, 16, 8), np.float32([[1, -2, 3], [0, 5, 1]])

    def loss(x, weight):
        return (choose_experts(x, weight, None, 3, "sigmoid", kernels=kernels)[1] * d_out).sum()

    with running(kernels):
        _, gradients = jax.device_get(jax.value_and_grad(loss, (0, 1))(x, weight))
    steps = [1e-7 * np.float64(each) for each in gradients]
    before, after = (
        by_sorting(*each, None, 3, "sigmoid")[1] for each in [(x, weight), (x + steps[0], weight + steps[1])]
    )
    assert ((after - before) * d_out).sum() == pytest.approx(1e7 * sum((step**2).sum() for step in steps), rel=1e-3)


def test_16_bits_are_refused():
    x, weight = draw(1, 8, 8)
    with pytest.raises(ValueError, match="must be float32"):
        choose_experts(np.float16(x), weight, None, 2, "softmax")
