import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import minimax_jax
from minimax_jax.model.weights import named_weights
from tests import numpy_model
from tests.support import exhaustive

TOKENS = np.random.RandomState(0).randint(0, 256, 44)  # Past the tiny M3's budget of 32.
PROBE = np.random.RandomState(1).randn(44, 288)


def loss(model):
    return jnp.sum(model(TOKENS[None])[0] * PROBE)


def difference(folder, name, direction, step=1e-6):
    """The float64 equations' derivative along a change to one stored tensor."""
    config, weights = numpy_model.read(folder)
    name = name if name == "lm_head.weight" else f"model.{name}"
    parts = {name: direction}
    if ".experts." in name:
        parts = {name.replace(".experts.", f".experts.{expert}."): part for expert, part in enumerate(direction)}

    def moved(distance):
        changed = weights | {name: weights[name] + distance * part for name, part in parts.items()}
        return np.sum(numpy_model.logits(config, changed, TOKENS) * PROBE)

    return (moved(step) - moved(-step)) / (2 * step)


def assert_match_finite_differences(folder, gradients):
    random = np.random.RandomState(2)
    for name, gradient in gradients.items():
        gradient = np.asarray(gradient[...])
        direction = random.randn(*gradient.shape)
        error = np.sum(gradient * direction) - difference(folder, name, direction)
        assert abs(error) <= 2e-4 * np.linalg.norm(gradient), name


@pytest.mark.parametrize(("name", "devices"), [("hybrid", 4), ("m2", 4), ("m3", 4), *exhaustive(("hybrid", 1))])
def test_jax_grad_matches_finite_differences_for_every_weight(checkpoint, name, devices):
    """On four devices each KV head is on two of them, and its gradient must be the sum of both."""
    model = minimax_jax.load(checkpoint(name), dtype="float32", tensor_parallel_size=devices)
    assert_match_finite_differences(checkpoint(name), named_weights(jax.jit(jax.grad(loss))(model)))


def test_gradients_pass_through_quantized_weights_without_training_them(checkpoint):
    model = minimax_jax.load(checkpoint("m2-fp8"), dtype="float32", tensor_parallel_size=2)
    gradients = {".".join(map(str, path)): value for path, value in nnx.to_flat_state(nnx.jit(nnx.grad(loss))(model))}
    assert "layers.0.post_attention_layernorm.weight" in gradients
    assert not [name for name in gradients if "_proj" in name or "experts" in name or "bias" in name]
    assert_match_finite_differences(checkpoint("m2-fp8"), gradients)
