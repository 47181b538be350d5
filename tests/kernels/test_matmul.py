import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.matmul import xla
from pallas_kernels.matmul.dense import MLPWeights, SwiGLU, matmul
from pallas_kernels.matmul.quantized import QuantizedWeight

TOKENS, HIDDEN, WIDTH = 37, 8, 12
random = np.random.RandomState(0)
X, SHARES = random.randn(TOKENS, HIDDEN).astype(np.float32), random.rand(TOKENS, 2).astype(np.float32)
ROUTINGS = {
    "random": random.randint(0, 5, (TOKENS, 2)),
    "all on one expert": np.full((TOKENS, 2), 4),
    "some elsewhere": random.randint(-3, 9, (TOKENS, 2)),
    "none here": np.full((TOKENS, 2), -1),
}


def experts(count):
    shapes = (count, WIDTH, HIDDEN), (count, WIDTH, HIDDEN), (count, HIDDEN, WIDTH)
    return MLPWeights(
        *(np.random.RandomState(i).randn(*shape).astype(np.float32) / 3 for i, shape in enumerate(shapes))
    )


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_routed_experts_match_a_float64_loop(routing, size):
    chosen, weights, expected = ROUTINGS[routing], experts(5), np.zeros(X.shape)
    for (token, choice), expert in np.ndenumerate(chosen):
        if 0 <= expert < 5:
            gate, up, down = (np.float64(stack[expert]) for stack in weights)
            neurons = gate @ X[token] / (1 + np.exp(-gate @ X[token])) * (up @ X[token])
            expected[token] += SHARES[token, choice] * (down @ neurons)
    for stack in weights:
        stack[~np.isin(np.arange(5), chosen)] = np.nan
    np.testing.assert_allclose(
        jax.jit(xla.routed_mlp, static_argnums=(4, 5))(X, chosen, SHARES, weights, size, SwiGLU()), expected, atol=1e-5
    )


@pytest.mark.parametrize("count", [5, 500])
def test_the_work_follows_the_choices_and_not_the_number_of_experts(count):
    chosen = ROUTINGS["random"]
    fold = jax.jit(lambda *args: xla._fold_tiles(lambda tiles, _: tiles + 1, 0, *args, 8))
    assert fold(X, chosen, SHARES, experts(count)) == np.ceil(np.bincount(chosen.ravel()) / 8).sum()


def test_each_block_of_a_quantised_weight_has_its_own_scale():
    values, scales = jnp.asarray(random.randn(6, HIDDEN), jnp.float8_e4m3fn), random.rand(2, 4).astype(np.float32)
    expected = X @ (np.float64(values) * np.kron(scales, np.ones((3, 2)))).T
    np.testing.assert_allclose(matmul(X, QuantizedWeight(values, scales)), expected, atol=1e-5)
