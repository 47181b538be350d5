"""What the matmul ops decide before any kernel runs: refusals, routes and tilings."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.dispatch import Unsupported
from pallas_kernels.matmul import MLPWeights, QuantizedWeight, linear, mlp, routed_mlp
from pallas_kernels.matmul.random_weights import random_matrix
from pallas_kernels.matmul.routing import route
from pallas_kernels.matmul.tiles import TILES
from tests.interpreter import needs_pallas

X = np.ones((2, 128), jnp.bfloat16)
PLAIN = np.ones((128, 128), jnp.bfloat16)
CHOICES, ROUTING_WEIGHTS = np.zeros((2, 1), np.int32), np.ones((2, 1), np.float32)


def fp8(rows=128, scales=(1, 1), dtype=jnp.float8_e4m3fn):
    return QuantizedWeight(np.ones((rows, 128), dtype), np.ones(scales, np.float32))


def int4(groups, **rest):
    return QuantizedWeight(np.full((128, 32), 0x9999, np.uint16), np.ones((128, groups), np.float16), **rest)


def stacked(*weights):
    return jax.tree.map(lambda array: array[None], MLPWeights(*weights))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_plain_dense_weights_are_xla_dots_whatever_is_asked(dtype):
    x, weight = np.ones((2, 5), dtype), np.ones((5, 5), dtype)
    assert (linear(x, weight, kernels="pallas") == 5).all()
    assert np.allclose(mlp(x, MLPWeights(weight, weight, weight), kernels="pallas"), 125 / (1 + np.exp(-5)), rtol=0.005)


@needs_pallas
@pytest.mark.parametrize(
    ("x", "weight", "cause"),
    [
        (np.float32(X), fp8(), "not float32"),
        (X, fp8(rows=96), "multiples of 64, not 96 x 128"),
        (X, fp8(scales=(4, 1)), r"blocks are \[32, 128\]"),
        (X, fp8(dtype=jnp.float8_e5m2), "cannot dequantize float8_e5m2"),
        (X, int4(groups=8), r"int4 whose blocks are \[1, 16\]"),
        (X, int4(groups=4, g_idx=np.arange(128) % 4), "act-order"),
    ],
)
def test_pallas_by_name_says_what_it_cannot_take(x, weight, cause):
    with pytest.raises(Unsupported, match=cause):
        linear(x, weight, kernels="pallas")
    assert (linear(x, weight) == 128).all()


@needs_pallas
def test_pallas_by_name_refuses_mixed_operands():
    with pytest.raises(Unsupported, match="in one format"):
        mlp(X, MLPWeights(fp8(), PLAIN, fp8()), kernels="pallas")
    with pytest.raises(Unsupported, match="float16 activations by bfloat16 weights"):
        routed_mlp(np.float16(X), CHOICES, ROUTING_WEIGHTS, stacked(PLAIN, PLAIN, PLAIN), kernels="pallas")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: linear(X, PLAIN, kernels="fast"), "kernels must be"),
        (lambda: linear(X, PLAIN, fp8_activations=True), "these are bfloat16"),
        (lambda: linear(X[:, :64], fp8()), r"got \[2, 64\] and \[128, 128\]"),
        (lambda: mlp(X, MLPWeights(PLAIN, PLAIN[:64], PLAIN)), "gate and up must have one shape"),
        (lambda: routed_mlp(X, CHOICES, ROUTING_WEIGHTS, MLPWeights(PLAIN, PLAIN, PLAIN)), r"\[experts, out, in\]"),
        (
            lambda: routed_mlp(X, CHOICES, ROUTING_WEIGHTS[:1], stacked(PLAIN, PLAIN, PLAIN)),
            "experts and routing_weights",
        ),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize(
    "choices",
    [
        np.random.default_rng(0).integers(-2, 42, (300, 2)),
        np.full((300, 2), 7),
        np.append(np.arange(40), np.zeros(560, int)).reshape(300, 2),
    ],
    ids=["random", "all on one expert", "the most tiles"],
)
def test_each_choice_gets_a_row_of_its_own_and_the_tiles_follow_the_choices(choices):
    experts, sources, rows = jax.device_get(jax.jit(route, static_argnums=(1, 2))(choices, 40, 8))
    here = (choices >= 0) & (choices < 40)
    assert (rows[~here] == -1).all()
    assert len(set(rows[here])) == here.sum()
    assert (experts[rows[here] // 8] == choices[here]).all()
    assert (sources[rows[here]] == np.nonzero(here)[0]).all()
    assert (experts < 40).sum() == np.ceil(np.bincount(choices[here]) / 8).sum()


@pytest.mark.parametrize("name", ["bfloat16", "FP8 blocks", "MXFP8", "NVFP4", "int4"])
def test_every_tunable_size_covers_the_columns_and_leaves_room_to_load_ahead(name):
    among = {field.name: field.metadata["among"] for field in dataclasses.fields(TILES) if field.metadata}
    for rows, columns in [(9216, 6144), (128, 6144), (6144, 192)]:
        weight = jax.eval_shape(lambda: random_matrix(jax.random.key(0), name, rows, columns))  # noqa: B023
        for *values, tokens, matrices in itertools.product(*among.values(), (1, 32, 64, 8192), (1, 2)):
            tiles = dataclasses.replace(TILES, **dict(zip(among, values, strict=True)))
            tiling = tiles.tiling(weight, matrices, tiles.tokens(tokens), 8, 1, fp8=False)
            assert columns % (tiling.depth * tiling.splits) == 0
            assert tiling.stages >= 2
