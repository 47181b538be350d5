"""The CPU's kernels against float64, on shapes that end inside a vector, a tile, a band and a panel."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import paged_decode, paged_prefill, paged_verify
from pallas_kernels.common import compat
from pallas_kernels.lightning import lightning_decode
from pallas_kernels.matmul import MLPWeights, QuantizedWeight, SwiGLU, linear, routed_mlp
from pallas_kernels.matmul.quantized import AdaptedWeight
from pallas_kernels.sparse import select_blocks, sparse_attention
from tests.pallas_kernels.forms import needs_native
from tests.pallas_kernels.matmul.test_matmul import CLAMPED, E4M3, exact, one, poisoned, routed_loop, stacks
from tests.pallas_kernels.paged import attention, random_contents, scattered_cache, stored_contents

pytestmark = needs_native

COLUMNS = {"float32": 7, "bfloat16": 1578, "float16": 37, "FP8 blocks": 900, "FP8 by row": 20, "MXFP8": 96}
COLUMNS |= {"NVFP4": 48, "MXFP4": 800, "int4": 96, "int4, zeros": 1568, "AWQ": 384, "int4 by row": 40}


@pytest.fixture(autouse=True)
def _float32_products(_any_cpu, monkeypatch):
    monkeypatch.setattr(compat, "multiplies_bfloat16", lambda: False)


def natively(op, *arrays, **options):
    """The op's result, once it is seen that a kernel gives it."""
    assert "minimax_jax_" in str(jax.make_jaxpr(lambda *arrays: op(*arrays, **options))(*arrays))
    # Outside a program each array has memory of its own, whose ends AddressSanitizer watches.
    with jax.disable_jit("ASAN_OPTIONS" in os.environ):
        return jax.tree.map(np.asarray, op(*jax.tree.map(jnp.array, arrays), **options))


def rows_for(name, rows, columns):
    return np.random.RandomState(rows).randn(rows, columns).astype(name if "float" in name else jnp.bfloat16)


@pytest.mark.parametrize("name", COLUMNS)
def test_a_product_is_exact_to_float32_and_a_rows_result_does_not_depend_on_its_few_neighbours(name):
    weight = one(stacks(name, COLUMNS[name], 136 if name in ("FP8 blocks", "MXFP8") else 96, 1).up)
    weight = weight if name == "FP8 blocks" else jax.tree.map(lambda x: x[:-7] if x.ndim == 2 else x, weight)
    x = rows_for(name, 41, COLUMNS[name])
    found = {rows: natively(linear, x[:rows], weight) for rows in (1, 2, 11, 41)}
    for rows, out in found.items():
        np.testing.assert_allclose(out, np.float64(x[:rows]) @ exact(weight).T, atol=2e-5)
    np.testing.assert_array_equal(found[2], found[11][:2])
    np.testing.assert_array_equal(found[1], found[11][:1])


def test_rows_of_an_odd_length_and_more_rows_than_a_task_takes():
    weight, x = rows_for("bfloat16", 397, 33), rows_for("bfloat16", 530, 33)
    np.testing.assert_allclose(natively(linear, x, weight), np.float64(x) @ np.float64(weight).T, atol=2e-5)


@pytest.mark.parametrize("rows", [4, 36])
def test_every_code_of_every_format_has_its_own_value(rows):
    codes, picks = np.arange(256, dtype=np.uint8)[:, None], np.eye(rows, 8, dtype=np.float32)
    ones, fours = np.ones((256, 1), np.float32), np.full((256, 4), 0x22, np.uint8)
    every_float16 = np.arange(2**16).astype(np.uint16).view(np.float16)[:, None]
    weights = [
        QuantizedWeight(codes.repeat(8, 1).view(E4M3), ones),
        QuantizedWeight(codes.repeat(4, 1), ones),
        QuantizedWeight(codes.repeat(4, 1).view(np.uint16), ones, zeros=codes[::-1] // 16),
        QuantizedWeight(fours, codes.view(E4M3)),
        QuantizedWeight(fours, np.maximum(codes, 1).view(jnp.float8_e8m0fnu)),
    ]
    for weight in weights:
        np.testing.assert_array_equal(natively(linear, picks, weight), picks @ exact(weight).T)
    found = natively(linear, np.ones((rows, 1), np.float16), every_float16)
    np.testing.assert_array_equal(found[0], np.float32(every_float16[:, 0]))


@pytest.mark.parametrize("tokens", [1, 9, 70])
@pytest.mark.parametrize("name", ["float32", "FP8 by row", "int4, zeros", "NVFP4"])
def test_experts_that_no_token_chose_are_not_read(name, tokens):
    weights, x = stacks(name, 96, 160, count=6), rows_for("float32", tokens, 96)
    experts = np.random.RandomState(0).choice([1, 1, 4, 4, 5, -1, 6], (tokens, 3))
    arguments = poisoned(x, experts, weights)
    found = natively(routed_mlp, *arguments, activation=CLAMPED)
    np.testing.assert_allclose(found, routed_loop(x, experts, arguments[2], weights, CLAMPED), atol=3e-5)
    assert not natively(routed_mlp, *poisoned(x, experts * 0 - 1, weights)).any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_inputs_and_activations_are_rounded_to_the_dtype(dtype):
    """With these weights an MLP gives x times x, and a tie goes to the even neighbour."""
    ties = 1 + np.arange(16, dtype=np.float32) * jnp.finfo(dtype).eps.astype(np.float32) / 2
    x, eye = np.concatenate([ties, np.random.RandomState(0).uniform(1, 2, 21).astype("f4")])[None], np.eye(37)[None]
    weights, choice = MLPWeights(*[eye.astype(dtype)] * 3), (np.zeros((1, 1), int), np.ones((1, 1), np.float32))
    found = natively(routed_mlp, x, *choice, weights, activation=SwiGLU(alpha=50), dtype=dtype)
    np.testing.assert_array_equal(found, np.square(np.float32(x.astype(dtype))).astype(dtype))


def test_adapters_and_matrices_in_two_formats():
    random, x = np.random.RandomState(0), rows_for("float32", 5, 96)
    a, b = np.float32(random.randn(3, 3, 96) / 10), np.float32(random.randn(3, 32, 3))
    plain, experts = stacks("float32", 96, 32), random.randint(-1, 3, (5, 2))
    for gate in (AdaptedWeight(plain.gate, a, b), stacks("int4", 96, 32).gate):
        arguments = x, experts, np.float32(random.rand(5, 2)), plain._replace(gate=gate)
        np.testing.assert_allclose(natively(routed_mlp, *arguments), routed_loop(*arguments, SwiGLU()), atol=3e-5)


@pytest.mark.parametrize(
    ("dtype", "dim", "group"), [("float32", 5, 1), ("bfloat16", 42, 7), ("float16", 24, 3), ("float8_e4m3fn", 36, 4)]
)
def test_attention_over_pages(dtype, dim, group):
    random, totals = np.random.RandomState(0), np.array([1, 700, 130])
    cache, table = scattered_cache(random_contents(random, totals, dim), dtype, width=8)
    stored = [stored_contents(cache, pages, total) for pages, total in zip(table, totals, strict=True)]
    q = np.float32(random.randn(160, 2 * group, dim))

    starts, lengths = np.array([0, 3, 140]), np.array([1, 131, 3])
    expected = np.zeros(q.shape)
    for start, length, kv in zip(starts, lengths, stored, strict=True):
        expected[start : start + length] = attention(q[start : start + length], *kv)
    found = natively(paged_prefill, q, cache, table, starts, lengths, totals - lengths)
    np.testing.assert_allclose(found, expected, atol=1e-5)

    found = natively(paged_decode, q[starts + lengths - 1], cache, table, totals * [0, 1, 1])
    np.testing.assert_allclose(found, expected[starts + lengths - 1] * [[[0]], [[1]], [[1]]], atol=1e-5)

    begins, ends = np.array([[3, 127, 300, 650]]), np.array([[129, 127, 699, 700]])
    (found,) = natively(paged_verify, q[None, :4], cache, table[1:2], ends, begins)
    for i in (0, 2, 3):
        seen = (x[begins[0, i] : ends[0, i]] for x in stored[1])
        np.testing.assert_allclose(found[i], attention(q[i : i + 1], *seen)[0], atol=1e-5)
    assert not found[1].any()


def test_nan_in_a_key_that_is_seen_is_not_lost():
    sequences = random_contents(np.random.RandomState(0), [300])
    sequences[0].k[5, 0, 3] = np.nan
    found = natively(paged_decode, np.ones((1, 2, 16), np.float32), *scattered_cache(sequences), np.array([300]))
    assert np.isnan(found[0]).all(1).tolist() == [True, False]


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 128)])
def test_blocks_are_chosen_and_attended_to(dtype, size):
    random, totals, lengths = np.random.RandomState(0), np.array([9, 1100, 40]), np.array([2, 3, 0])
    sequences = [each._replace(index_k=each.index_k.round()) for each in random_contents(random, totals, 11)]
    cache, table = scattered_cache(sequences, dtype, index_dtype=dtype)
    index_q, q = np.float32(random.randint(-1, 2, (7, 2, 11))), np.float32(random.randn(7, 6, 11))
    spans = np.array([0, 3, 7]), lengths, totals - lengths
    rule = {"block_size": size, "top_blocks": 6, "init_blocks": 1, "local_blocks": 2}
    blocks = natively(select_blocks, index_q, cache, table, *spans, **rule)
    found = natively(sparse_attention, q, cache, blocks, table, *spans, block_size=size)
    assert (blocks[[2, 6]] == -1).all()
    assert not found[[2, 6]].any()
    for token, row, end in [(0, 0, 8), (1, 0, 9), (3, 1, 1098), (5, 1, 1100)]:
        products = sequences[row].index_k[:end, 0] @ index_q[token].T
        scores = np.maximum.reduceat(products, np.arange(0, end, size)).T
        scores[:, [0, -1]] = scores[:, -2:] = np.inf
        best = np.sort(np.argsort(-scores, kind="stable")[:, :6])
        np.testing.assert_array_equal(blocks[token], np.pad(best, ((0, 0), (0, 6 - best.shape[1])), constant_values=-1))
        allowed = (np.arange(end) // size == best[..., None]).any(1)[None]
        expected = attention(q[token : token + 1], *stored_contents(cache, table[row], end), allowed)
        np.testing.assert_allclose(found[token], expected[0], atol=1e-5)


def test_lightning_states_advance_in_place_or_into_another_row():
    random, slopes = np.random.RandomState(0), np.float32([0.5, 1e-4, 0])
    (q, k, v), pool = np.float32(random.randn(3, 4, 3, 21)), np.float32(random.randn(5, 3, 21, 21))
    initial, final = np.int32([0, 1, -1, 9]), np.int32([0, 2, 3, -1])
    out, after = natively(lightning_decode, q, k, v, slopes, pool, initial, final)
    states = np.concatenate([np.float64(pool[:2]), np.zeros((2, 3, 21, 21))]) * np.exp(-slopes)[:, None, None]
    states += k[..., :, None] * v[..., None, :]
    np.testing.assert_allclose(out, np.einsum("bhd,bhde->bhe", q, states), atol=2e-5)
    np.testing.assert_allclose(after[[0, 2, 3]], states[:3], atol=2e-6)
    np.testing.assert_array_equal(after[[1, 4]], pool[[1, 4]])
