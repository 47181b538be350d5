"""Both versions of both lightning ops against a float64 recurrence. Run this module to print their errors."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels import dispatch
from pallas_kernels.lightning import activate_and_decode, lightning_decode, lightning_prefill, xla
from pallas_kernels.lightning.tiles import TILES, Tiles
from tests.interpreter import needs_pallas, race_free

SLOWEST_RELEASED_SLOPE = 4.9486e-5
INTERPRETED = [pytest.mark.interpreted, needs_pallas]


class Version(NamedTuple):
    kernels: str
    dtype: str
    tolerance: float

    def running(self):
        return race_free() if self.kernels == "pallas" else contextlib.nullcontext()

    def __call__(self, op, *inputs):
        with self.running():
            return jax.device_get(op(*inputs, kernels=self.kernels))


XLA = pytest.param(Version("xla", "float32", 1e-5), id="xla-float32")
XLA_BF16 = pytest.param(Version("xla", "bfloat16", 1e-5), id="xla-bfloat16")
XLA_F16 = pytest.param(Version("xla", "float16", 1e-5), id="xla-float16")
PALLAS = pytest.param(Version("pallas", "bfloat16", 4e-3), id="pallas-bfloat16", marks=INTERPRETED)
PALLAS_F16 = pytest.param(Version("pallas", "float16", 5e-4), id="pallas-float16", marks=INTERPRETED)


@pytest.fixture(autouse=True, scope="module")
def _own_programs():
    """Some tests trace with other tile sizes."""
    yield
    jax.clear_caches()


def draw(tokens, dtype, slopes=(0.01,), rows=6, dim=128, seed=0):
    """q, k, v, slopes and pool."""
    rng = np.random.default_rng(seed)
    q, k, v = rng.normal(size=(3, tokens, len(slopes), dim)).astype(jnp.dtype(dtype))
    return q, k, v, np.float32(slopes), np.float32(4 * rng.normal(size=(rows, len(slopes), dim, dim)))


def table(*sequences):
    """Columns from rows of (start, length, initial index, final index), or of just the two indices."""
    return tuple(np.array(sequences, np.int32).T)


def recurrence(q, k, v, slopes, pool, starts, lengths, initial_index, final_index):
    q, k, v, slopes, pool = (np.asarray(x).astype(np.float64) for x in (q, k, v, slopes, pool))
    out, new_pool = np.zeros_like(q), pool.copy()
    for start, length, initial, final in zip(starts, lengths, initial_index, final_index, strict=True):
        state = pool[initial] if initial >= 0 else np.zeros_like(pool[0])
        for t in range(start, start + length):
            state = np.exp(-slopes)[:, None, None] * state + k[t, :, :, None] * v[t, :, None, :]
            out[t] = (q[t, :, None, :] @ state)[:, 0]
        if final >= 0:
            new_pool[final] = state
    return out, new_pool


def assert_close(actual, expected, tolerance):
    """For each token or pool row and each head, so that one wrong row cannot hide among many right ones."""
    actual, expected = (np.asarray(x, np.float64).reshape(*x.shape[:2], -1) for x in (actual, expected))
    error, size = np.linalg.norm(actual - expected, axis=-1), np.linalg.norm(expected, axis=-1)
    # A single row may be small by chance, so it is allowed some slack and measured against its head's median too.
    assert np.all(error <= 2 * tolerance * np.maximum(size, np.median(size, axis=0)))
    assert np.linalg.norm(error) <= tolerance * np.linalg.norm(size)


def assert_results(actual, expected, old_pool, final_index, tolerance):
    written = np.isin(np.arange(len(old_pool)), final_index)
    assert actual[0].dtype == actual[1].dtype == np.float32
    assert_close(actual[0], expected[0], tolerance)
    assert_close(actual[1][written], expected[1][written], tolerance)
    assert actual[1][~written].tobytes() == old_pool[~written].tobytes()


# All have 700 tokens and six sequences, so that each version compiles once.
PACKINGS = {
    "several segments, in place and forked": table(
        (3, 530, 0, 0), (533, 1, 1, 2), (540, 63, 1, 3), (603, 97, -1, 4), (700, 0, -1, -1), (700, 0, -1, -1)
    ),
    "two long sequences among empty ones": table(
        (0, 0, 0, 1), (0, 257, -1, 2), (257, 0, -1, 3), (257, 0, -1, -1), (330, 300, 0, -1), (699, 1, 0, 4)
    ),
    "several in one chunk, and one of exactly a segment": table(
        (1, 2, 0, 0), (3, 7, -1, 1), (11, 31, 2, 2), (42, 22, 3, -1), (64, 256, 4, 4), (320, 0, -1, -1)
    ),
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("version", [XLA, XLA_BF16, PALLAS])
def test_prefill_matches_the_recurrence_with_nan_in_all_unused_memory(version, packing):
    q, k, v, slopes, pool = draw(700, version.dtype)
    starts, lengths, initial_index, final_index = PACKINGS[packing]
    token = np.arange(700)[:, None]
    gap = ~((token >= starts) & (token < starts + lengths)).any(1)
    q[gap] = k[gap] = v[gap] = np.nan
    pool[~np.isin(np.arange(len(pool)), initial_index)] = np.nan
    inputs = q, k, v, slopes, pool, *PACKINGS[packing]

    out, new_pool = version(lightning_prefill, *inputs)

    assert_results((out, new_pool), recurrence(*inputs), pool, final_index, version.tolerance)
    assert not out[gap].any()


@pytest.mark.filterwarnings("ignore:invalid value encountered")
@pytest.mark.parametrize("version", [XLA, PALLAS])
def test_nan_and_inf_stay_in_their_own_sequence(version):
    q, k, v, slopes, pool = draw(700, version.dtype)
    clean = table((270, 300, 1, 1), (575, 9, 3, 3))
    expected = recurrence(q, k, v, slopes, pool, *clean)
    k[:270], v[:270], pool[0], q[570:575], k[570:575], v[570:575] = np.nan, np.inf, np.nan, np.inf, np.inf, np.nan
    empty = (700, 0, -1, -1)
    sequences = table((0, 270, 0, 0), (270, 300, 1, 1), (570, 5, 2, 2), (575, 9, 3, 3), empty, empty)

    out, new_pool = version(lightning_prefill, q, k, v, slopes, pool, *sequences)

    assert np.isnan(out[:270]).all()
    for span in (slice(270, 570), slice(575, 584)):
        assert_close(out[span], expected[0][span], version.tolerance)
    assert_close(new_pool[[1, 3]], expected[1][[1, 3]], version.tolerance)


@pytest.mark.parametrize("version", [XLA, XLA_F16, PALLAS_F16])
def test_nothing_overflows_for_any_slope_or_far_past_the_range_of_float16(version):
    q, k, v, slopes, pool = draw(100, version.dtype, slopes=(0.0, 0.8, 1e4), rows=2)
    q, k, v = (np.abs(x) * x.dtype.type(200) for x in (q, k, v))
    inputs = q, k, v, slopes, pool * np.float32(1e6), *table((5, 90, 0, 1))
    expected = recurrence(*inputs)
    assert expected[1][1].max() > 100 * 65504
    assert_results(version(lightning_prefill, *inputs), expected, inputs[4], [1], version.tolerance)


@pytest.mark.parametrize("version", [XLA_F16, PALLAS_F16])
def test_small_columns_of_the_state_keep_their_digits_beside_large_ones(version):
    q, k, v, slopes, pool = draw(100, version.dtype, rows=1)
    sizes = np.float32(2.0 ** np.linspace(-10, 10, 128))
    inputs = q, k, (v * sizes).astype(v.dtype), slopes, pool * sizes, *table((0, 100, 0, 0))
    out, expected = version(lightning_prefill, *inputs)[0], recurrence(*inputs)[0]
    assert np.all(np.linalg.norm(out - expected, axis=0) < 2 * version.tolerance * np.linalg.norm(expected, axis=0))


@pytest.mark.parametrize("version", [PALLAS])
def test_the_smallest_tiles_that_a_sweep_may_choose(version, monkeypatch):
    """No other test has these shapes, so they are traced anew."""
    for field in dataclasses.fields(Tiles):
        monkeypatch.setattr(TILES, field.name, min(field.metadata.get("among", [field.default])))
    q, k, v, slopes, pool = draw(270, version.dtype, rows=3)
    prefill = q, k, v, slopes, pool, *table((5, 265, 0, 1))
    assert_results(version(lightning_prefill, *prefill), recurrence(*prefill), pool, [1], version.tolerance)
    token = q[:1], k[:1], v[:1], slopes, pool
    expected = recurrence(*token, *table((0, 1, 0, 1)))
    assert_results(version(lightning_decode, *token, *table((0, 1))), expected, pool, [1], 1e-6)


@pytest.mark.parametrize("version", [PALLAS])
def test_a_block_takes_several_segments_when_heads_are_many(version, monkeypatch):
    monkeypatch.setattr(Tiles, "lanes", lambda self, heads: 2)  # as with 64 heads
    sequences = table((0, 3, 0, 0), (3, 11, 1, 1), (14, 0, 2, 2), (15, 6, -1, 3), (21, 8, 4, 4), (29, 0, -1, -1))
    inputs = *draw(29, version.dtype), *sequences
    assert_results(version(lightning_prefill, *inputs), recurrence(*inputs), inputs[4], range(5), version.tolerance)


@pytest.mark.parametrize(("tokens", "dim"), [(1, 8), (37, 16), (2500, 24)])
def test_xla_takes_any_length_and_width(tokens, dim):
    inputs = *draw(tokens, "float32", slopes=(0.5, 1e-3, 1e-5), dim=dim), *table((0, tokens, 2, 1))
    assert_results(jax.device_get(lightning_prefill(*inputs)), recurrence(*inputs), inputs[4], [1], 1e-5)


@pytest.mark.parametrize("version", [XLA, XLA_F16, PALLAS, PALLAS_F16])
def test_decode_matches_the_recurrence_in_place_forked_fresh_and_padded(version):
    check_decode(version.dtype, functools.partial(version, lightning_decode))


@pytest.mark.parametrize("version", [XLA, PALLAS])
def test_decode_from_the_projections_of_some_of_the_heads(version):
    *_, slopes, pool = draw(2, version.dtype, slopes=(0.8, 0.001), rows=3)
    projected, indices = np.float32(np.random.default_rng(1).normal(size=(2, 1024))), table((0, 2), (-1, 1))
    qkv = np.float64(projected[:, :768]).reshape(2, 2, 3, 128).transpose(2, 0, 1, 3)
    q, k, v = (qkv / (1 + np.exp(-qkv))).astype(jnp.dtype(version.dtype))
    expected = recurrence(q, k, v, slopes, pool, range(2), [1, 1], *indices)
    arguments = projected, np.float32([9, 9, *slopes]), np.int32(2), pool, *indices, version.dtype
    *actual, squares = version(activate_and_decode, *arguments)
    assert_results(actual, expected, pool, [1, 2], 1e-5)
    np.testing.assert_allclose(squares.sum(1), (expected[0] ** 2).sum((1, 2)), rtol=1e-5)


def test_the_xla_decode_for_gpus_does_too(monkeypatch):
    monkeypatch.setattr(dispatch, "_takes_cpu_forms", lambda: False)
    check_decode("float32", lambda *inputs: jax.device_get(jax.jit(xla.decode)(*inputs)))


def check_decode(dtype, decode):
    q, k, v, slopes, pool = draw(5, dtype, slopes=(0.8, 0.001))
    initial_index, final_index = table((0, 0), (1, 2), (1, -1), (-1, 3), (-1, -1))
    pool[2:] = np.nan
    expected = recurrence(q, k, v, slopes, pool, range(5), [1] * 5, initial_index, final_index)
    actual = decode(q, k, v, slopes, pool, initial_index, final_index)
    assert_results(actual, expected, pool, final_index, 1e-6)


@pytest.mark.parametrize("version", [XLA, PALLAS])
def test_decode_takes_any_slope(version):
    q, k, v, slopes, pool = draw(1, version.dtype, slopes=(0.0, 5.0, np.inf), rows=1)
    expected = recurrence(q, k, v, slopes, pool, *table((0, 1, 0, 0)))
    assert_results(version(lightning_decode, q, k, v, slopes, pool, *table((0, 0))), expected, pool, [0], 1e-6)


@pytest.mark.parametrize("version", [XLA, PALLAS])
def test_padding_and_chunking_do_not_decay_the_state(version):
    q, k, v, slopes, pool = draw(32, version.dtype, slopes=(0.2,), rows=1)
    expected = recurrence(q, k, v, slopes, pool, *table((0, 13, -1, 0)))[1]
    _, padded = version(lightning_prefill, q, k, v, slopes, pool, *table((0, 13, -1, 0)))
    _, pieces = version(lightning_prefill, q, k, v, slopes, pool, *table((0, 5, -1, 0)))
    _, pieces = version(lightning_decode, q[5:6], k[5:6], v[5:6], slopes, pieces, *table((0, 0)))
    _, pieces = version(lightning_prefill, q, k, v, slopes, pieces, *table((6, 7, 0, 0)))
    assert_close(padded, expected, version.tolerance)
    assert_close(pieces, expected, version.tolerance)


@needs_pallas
def test_the_decode_kernel_keeps_the_digits_of_slow_decays():
    from pallas_kernels.lightning.hopper.decode_kernel import expm1

    slopes = np.geomspace(1e-8, 100, 50, dtype=np.float32)
    np.testing.assert_allclose(expm1(-slopes), np.expm1(-np.float64(slopes)), rtol=1e-6)


# Interpreting 3,000 steps takes minutes, so the kernel takes over for the last few.
@pytest.mark.parametrize("version", [XLA_BF16, PALLAS])
def test_the_slowest_decay_survives_3000_bf16_decode_steps(version):
    ones, slopes = jnp.ones((1, 1, 128), jnp.bfloat16), np.float32([SLOWEST_RELEASED_SLOPE])

    def steps(count, pool, kernels):
        def step(_, pool):
            return lightning_decode(ones, ones, ones, slopes, pool, *table((0, 0)), kernels=kernels)[1]

        return lax.fori_loop(0, count, step, pool)

    pool = version(steps, 5, steps(2995, jnp.zeros((1, 1, 128, 128)), "xla"))
    expected = np.exp(-SLOWEST_RELEASED_SLOPE * np.arange(3000)).sum()
    assert round(expected) == 2788
    np.testing.assert_allclose(pool, expected, rtol=1e-5)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("version", [XLA, PALLAS])
def test_heads_split_over_a_mesh_inside_loops(version, devices):
    q, k, v, slopes, pool = draw(12, version.dtype, slopes=(0.3, 0.01), rows=2)
    axes = ("a", "b", "c", "d")
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:devices], (1, devices, 1, 1)), axes)

    def generate(q, k, v, slopes, pool, kernels):
        out, pool = lightning_prefill(q[:10], k[:10], v[:10], slopes, pool, *table((0, 10, 0, 1)), kernels=kernels)

        def step(pool, token):
            out, pool = lightning_decode(*token, slopes, pool, *table((1, 1)), kernels=kernels)
            return pool, out[0]

        pool, more = lax.scan(step, pool, (q[10:, None], k[10:, None], v[10:, None]))
        return jnp.concatenate([out, more]), pool

    def sharded(*inputs, kernels):
        heads = jax.P(None, axes)
        specs = {"in_specs": (heads, heads, heads, jax.P(axes), heads), "out_specs": heads}
        local = functools.partial(generate, kernels=kernels)
        return jax.jit(jax.shard_map(local, mesh=mesh, check_vma=False, **specs))(*inputs)

    expected = recurrence(q, k, v, slopes, pool, *table((0, 12, 0, 1)))
    assert_results(version(sharded, q, k, v, slopes, pool), expected, pool, [1], version.tolerance)


@pytest.mark.parametrize(
    ("version", "tokens", "dim"),
    [(XLA.values[0], 640, 8), pytest.param(PALLAS.values[0], 64, 128, marks=INTERPRETED)],
    ids=["xla", "pallas"],
)
def test_gradients_match_the_recurrence(version, tokens, dim):
    q, k, v, slopes, pool = draw(tokens, version.dtype, slopes=(0.7, 0.003), dim=dim)
    sequences = table((1, 9, 1, 2), (12, 7, 1, -1), (19, 0, 1, 3), (19, 3, -1, 4), (23, tokens - 25, 0, 0))
    d_out, _, _, _, d_pool = draw(tokens, "float32", slopes, dim=dim, seed=1)
    primals = {"q": q, "k": k, "v": v, "pool": pool}

    def loss(op, primals):
        out, pool = op(primals["q"], primals["k"], primals["v"], slopes, primals["pool"], *sequences)
        return (out * d_out).sum() + (pool * d_pool).sum()

    def gradients(kernels):
        return jax.value_and_grad(functools.partial(loss, functools.partial(lightning_prefill, kernels=kernels)))(
            primals
        )

    # The loss is linear in each input, so a finite difference of any size is exact.
    rng, base = np.random.default_rng(2), loss(recurrence, primals)
    for name, gradient in version(gradients)[1].items():
        assert gradient.dtype == primals[name].dtype
        gradient = gradient.astype(np.float64)
        for direction in rng.normal(size=(3, *gradient.shape)):
            difference = loss(recurrence, primals | {name: primals[name].astype(np.float64) + direction}) - base
            assert abs((gradient * direction).sum() - difference) < 2 * version.tolerance * np.linalg.norm(gradient)


if __name__ == "__main__":
    for version in (case.values[0] for case in (XLA, XLA_BF16, PALLAS, PALLAS_F16)):
        q, k, v, *rest = draw(700, version.dtype, slopes=(0.3, 0.001), rows=1)
        for op, inputs, sequence in [
            (lightning_prefill, (q, k, v, *rest, *table((0, 700, 0, 0))), (0, 700, 0, 0)),
            (lightning_decode, (q[:1], k[:1], v[:1], *rest, *table((0, 0))), (0, 1, 0, 0)),
        ]:
            pairs = zip(version(op, *inputs), recurrence(*inputs[:5], *table(sequence)), strict=True)
            out, state = (np.linalg.norm(actual - expected) / np.linalg.norm(expected) for actual, expected in pairs)
            print(f"{version.kernels} {version.dtype} {op.__name__}: output {out:.1e}, state {state:.1e}")
