import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common.runs import fold_runs
from pallas_kernels.matmul import dense, xla
from pallas_kernels.matmul.dense import MLPWeights, SwiGLU, matmul
from pallas_kernels.matmul.quantized import QuantizedWeight, dequantize, e4m3_values
from tests.pallas_kernels.matmul.test_matmul import exact, one, stacks

TOKENS, HIDDEN, WIDTH = 37, 8, 12
random = np.random.RandomState(0)
X, ROUTING_WEIGHTS = random.randn(TOKENS, HIDDEN).astype(np.float32), random.rand(TOKENS, 2).astype(np.float32)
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


@pytest.mark.parametrize("size", [1, 8, 64])
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("forms", ["for a CPU", "for a GPU"], indirect=True)
def test_routed_experts_match_a_float64_loop(routing, size, forms):
    chosen, weights, expected = ROUTINGS[routing], experts(5), np.zeros(X.shape)
    for (token, choice), expert in np.ndenumerate(chosen):
        if 0 <= expert < 5:
            gate, up, down = (np.float64(stack[expert]) for stack in weights)
            activations = gate @ X[token] / (1 + np.exp(-gate @ X[token])) * (up @ X[token])
            expected[token] += ROUTING_WEIGHTS[token, choice] * (down @ activations)
    for stack in weights:
        stack[~np.isin(np.arange(5), chosen)] = np.nan
    np.testing.assert_allclose(
        jax.jit(xla.tiled_mlp, static_argnums=(4, 5))(X, chosen, ROUTING_WEIGHTS, weights, size, SwiGLU()),
        expected,
        atol=1e-5,
    )


@pytest.mark.parametrize("count", [5, 500])
def test_the_work_follows_the_choices_and_not_the_number_of_experts(count):
    chosen = ROUTINGS["random"]
    fold = jax.jit(lambda *args: xla._fold_tiles(lambda tiles, _: tiles + 1, 0, args, 8))
    assert fold(X, chosen, ROUTING_WEIGHTS, experts(count)) == np.ceil(np.bincount(chosen.ravel()) / 8).sum()


def test_what_would_half_fill_a_tile_goes_in_small_ones():
    keys = np.random.RandomState(0).permutation(np.repeat([-1, 0, 2, 3, 7], [5, 9, 8, 19, 1]))
    rows = fold_runs(lambda rows, run: rows.at[run.key].add(len(run.members)), jnp.zeros(8, int), keys, 16, small=4)
    assert rows.tolist() == [16, 0, 8, 20, 0, 0, 0, 4]


def test_each_block_of_a_quantized_weight_has_its_own_scale():
    values, scales = jnp.asarray(random.randn(6, HIDDEN), jnp.float8_e4m3fn), random.rand(2, 4).astype(np.float32)
    expected = X @ (np.float64(values) * np.kron(scales, np.ones((3, 2)))).T
    np.testing.assert_allclose(matmul(X, QuantizedWeight(values, scales)), expected, atol=1e-5)


def test_mxfp8_scales_are_powers_of_two_and_nvfp4_codes_unpack_low_nibble_first():
    exponents = np.array([[126, 130]], np.uint8).view(jnp.float8_e8m0fnu)
    assert dequantize(QuantizedWeight(jnp.ones((1, 4), jnp.float8_e4m3fn), exponents), jnp.float32).tolist() == [
        [0.5, 0.5, 8, 8]
    ]

    packed = np.array([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], np.uint8)
    weight = QuantizedWeight(packed, np.array([[3]], jnp.float8_e4m3fn), np.float32([6]))
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    np.testing.assert_array_equal(dequantize(weight, jnp.float32)[0], np.concatenate([sizes, -sizes]) / 2)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.bfloat16])
@pytest.mark.parametrize(("tokens", "size"), [(1, 1), (TOKENS, 4), (TOKENS, 8), (TOKENS, 64)])
def test_only_the_chosen_experts_are_ever_dequantized(dtype, tokens, size):
    stack = jax.ShapeDtypeStruct((256, 128, 128), dtype)
    weight = QuantizedWeight(stack, np.ones((256, 1, 1), np.float32)) if dtype == jnp.float8_e4m3fn else stack
    rows = np.ones((tokens, 128), jnp.bfloat16), ROUTINGS["random"][:tokens], ROUTING_WEIGHTS[:tokens]
    lowered = jax.jit(xla.tiled_mlp, static_argnums=(4, 5)).lower(*rows, MLPWeights(*[weight] * 3), size, SwiGLU())
    assert lowered.compile().memory_analysis().temp_size_in_bytes < stack.size / 4


@pytest.mark.parametrize("name", ["AWQ", "NVFP4"])
def test_a_4_bit_projection_is_widened_a_tile_at_a_time_forwards_and_backwards(name, monkeypatch):
    monkeypatch.setattr(dense, "_most_widened", lambda: 2**13)
    weight, x = one(stacks(name, 256, 1000, 1).up), np.float32(np.random.RandomState(0).randn(2, 256))

    def both(x, weight):
        out, pull_back = jax.vjp(lambda x: matmul(x, weight), x)
        return out, pull_back(out)[0]

    compiled = jax.jit(both).lower(x, weight).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1000 * 256
    out, d_x = compiled(x, weight)
    np.testing.assert_allclose(out, x @ exact(weight).T, atol=2e-5)
    np.testing.assert_allclose(d_x, out @ exact(weight), atol=2e-4)


def test_each_column_in_act_order_takes_its_own_groups_scale_and_zero():
    weight = one(stacks("int4, zeros", 128, 16, 1).up)._replace(g_idx=np.random.RandomState(0).randint(0, 4, 128))
    np.testing.assert_array_equal(dequantize(weight, jnp.float32), exact(weight))


def test_every_e4m3_scale_of_nvfp4_counts_subnormals_too():
    scales = np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn)[:, None]
    weight = QuantizedWeight(np.full((127, 8), 0x22, np.uint8), scales, np.float32([1]))
    np.testing.assert_array_equal(jax.jit(dequantize, static_argnums=1)(weight, "float32")[:, :1], np.float32(scales))


def test_every_e4m3_code_dequantizes_to_its_own_value():
    codes = np.arange(256, dtype=np.uint8)
    found, expected = jax.jit(e4m3_values)(codes.view(np.int8)), np.float32(codes.view(jnp.float8_e4m3fn))
    np.testing.assert_array_equal(found, expected)
    assert np.signbit(found[128])


@pytest.mark.parametrize("rows", [1, 4, 5, 128])
@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("bfloat16", 768),
        ("float16", 136),
        ("float32", 7),
        ("FP8 blocks", 1152),
        ("MXFP8", 96),
        ("NVFP4", 32),
        ("AWQ", 256),
    ],
)
def test_products_of_few_and_many_rows_are_exact_to_float32(name, columns, rows):
    weights = stacks(name, columns, 256)
    x = np.random.RandomState(0).randn(rows, columns).astype(name if "float" in name else jnp.bfloat16)
    expected = np.float64(x) @ exact(one(weights.gate, 2)).T
    np.testing.assert_allclose(jax.jit(matmul)(x, one(weights.gate, 2)), expected, atol=2e-5)


def test_a_product_of_few_rows_has_the_gradients_of_a_dot():
    weight, d_out = experts(1).gate[0], np.float32(np.random.RandomState(1).randn(2, WIDTH))
    d_x, d_weight = jax.vjp(matmul, X[:2], weight)[1](d_out)
    np.testing.assert_allclose(d_x, d_out @ weight, atol=1e-5)
    np.testing.assert_allclose(d_weight, d_out.T @ X[:2], atol=1e-5)
