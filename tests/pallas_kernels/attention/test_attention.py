"""One suite for the XLA version and the kernels. Run as a module, it prints their errors."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dispatch
from pallas_kernels.attention import cpu, empty_pages, paged_decode, paged_prefill, write_pages, xla
from pallas_kernels.attention.tiles import TILES
from tests.interpreter import needs_pallas, race_free
from tests.pallas_kernels.forms import NATIVE, gpu_forms
from tests.pallas_kernels.paged import (
    DIM,
    HEADS,
    KV_HEADS,
    attention,
    random_contents,
    scattered_cache,
    stored_contents,
)

BF16, F16, F32, E4M3, E5M2 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn, jnp.float8_e5m2
BOUND = 0.005
INTERPRETED = [pytest.mark.interpreted, needs_pallas]


@pytest.fixture(params=["xla", "xla for a GPU", NATIVE, pytest.param("pallas", marks=INTERPRETED)])
def kernels(request):
    with {"xla for a GPU": gpu_forms, "pallas": race_free}.get(request.param, contextlib.nullcontext)():
        yield request.param.split()[0]


@pytest.fixture
def retile(monkeypatch):
    """Set tile sizes, which are read when an op is traced. `xla_pages` is the XLA version's pages a step."""

    def apply(xla_pages=1, multiprocessors=132, **sizes):
        monkeypatch.setattr(dispatch, "multiprocessors", lambda: multiprocessors)
        monkeypatch.setattr(xla, "PAGES_PER_STEP", xla_pages)
        monkeypatch.setattr(cpu, "SPAN_PAGES", xla_pages + 1)
        for name, size in sizes.items():
            monkeypatch.setattr(TILES, name, size)
        jax.clear_caches()

    yield apply
    jax.clear_caches()


@dataclasses.dataclass
class Problem:
    """Packed sequences, with NaN in every gap and unwritten position, and pages that do not exist in the table."""

    spans: list
    tokens: int
    group: int = 1
    kv_heads: int = 1
    dtype: type = BF16
    stored: type = BF16
    sharpness: float = 1

    def __post_init__(self):
        random = np.random.RandomState(0)
        self.starts, self.lengths, self.context = np.array(self.spans).T
        sequences = random_contents(random, self.context + self.lengths, 128, kv_heads=self.kv_heads)
        for each in sequences:  # No two positions of an FP8 cache have like scales.
            each.k[...] *= random.uniform(0.5, 1.5, (*each.k.shape[:2], 1))
            each.v[...] *= random.uniform(0.5, 1.5, (*each.v.shape[:2], 1))
        longest = max(self.context + self.lengths)
        self.cache, self.table = scattered_cache(sequences, self.stored, width=longest // 128 + 2)
        self.q = np.full((self.tokens, self.group * self.kv_heads, 128), np.nan, self.dtype)
        for start, length, _ in self.spans:
            self.q[start : start + length] = self.sharpness * random.randn(length, *self.q.shape[1:])

    @classmethod
    def decoding(cls, ends, **options):
        return cls([(row, min(end, 1), max(end - 1, 0)) for row, end in enumerate(ends)], len(ends), **options)

    def prefill(self, kernels):
        return paged_prefill(self.q, self.cache, self.table, self.starts, self.lengths, self.context, kernels=kernels)

    def decode(self, kernels):
        return paged_decode(self.q, self.cache, self.table, self.context + self.lengths, kernels=kernels)

    def error(self, out, rows=slice(None)):
        """The worst relative error of a sequence, against float64 on the numbers in the cache. Gaps must be zero."""
        assert out.dtype == F32
        out, errors = np.asarray(out), []
        assert not out[np.isnan(np.float32(self.q[:, 0, 0]))].any()
        for (start, length, context), pages in zip(self.spans[rows], self.table[rows], strict=True):
            if length:
                own = slice(start, start + length)
                expected = attention(self.q[own], *stored_contents(self.cache, pages, context + length))
                errors.append(np.linalg.norm(out[own] - expected) / np.linalg.norm(expected))
        return np.max(errors)


EDGES = [1, 127, 0, 128, 129, 640]
# An empty sequence, three that share a tile, one across two tiles, gaps, and a tile that is all gap.
PACKED = [(1, 1, 0), (3, 0, 0), (3, 70, 127), (75, 150, 300), (390, 5, 0)]


@pytest.mark.parametrize(
    ("group", "kv_heads", "dtype", "stored", "tiles"),
    [
        (6, 2, BF16, BF16, {}),
        (1, 2, F16, F16, {"multiprocessors": 2, "decode_stages": 3, "xla_pages": 2}),
        (16, 1, BF16, E4M3, {"multiprocessors": 1, "decode_stages": 2}),
        (3, 2, F16, E5M2, {"decode_pages": 1, "merge_splits": 2}),
    ],
)
def test_decode_around_page_edges(kernels, retile, group, kv_heads, dtype, stored, tiles):
    retile(**tiles)
    # Sharp scores give the splits unlike denominators, without which a wrong merge is nearly right.
    problem = Problem.decoding(EDGES, group=group, kv_heads=kv_heads, dtype=dtype, stored=stored, sharpness=2)
    assert problem.error(problem.decode(kernels)) < BOUND


@pytest.mark.parametrize(
    ("group", "kv_heads", "dtype", "stored", "tiles"),
    [
        (1, 1, BF16, E4M3, {}),
        (1, 1, F16, F16, {"prefill_stages": 2, "xla_pages": 2, "multiprocessors": 12, "prefill_pages": 1}),
    ],
)
def test_prefill_of_packed_sequences_after_cached_prefixes(kernels, retile, group, kv_heads, dtype, stored, tiles):
    retile(**tiles)
    problem = Problem(PACKED, 397, group, kv_heads, dtype, stored)
    assert problem.error(problem.prefill(kernels)) < BOUND


@pytest.mark.parametrize("stored", [BF16, E4M3])
def test_a_short_chunk_after_a_long_context_is_split_among_blocks(kernels, retile, stored):
    """The first sequence's last split begins within its chunk, so some queries see nothing there."""
    retile(multiprocessors=4, prefill_pages=1)
    problem = Problem([(2, 60, 750), (70, 9, 3)], 90, stored=stored, sharpness=2)
    assert TILES.prefill_splits(1, problem.table.shape[1]) == 4
    assert problem.error(problem.prefill(kernels)) < BOUND


def test_a_narrow_decode_is_the_float32_one_rounded(kernels):
    problem = Problem.decoding([0, 300], group=6)
    narrow = paged_decode(problem.q, problem.cache, problem.table, np.array([0, 300]), kernels=kernels, narrow=True)
    assert narrow.tobytes() == problem.decode(kernels).astype(BF16).tobytes()


def test_a_cpu_leaves_out_the_mask_only_on_spans_that_are_all_past():
    span = cpu.SPAN_PAGES * 128
    decode = Problem.decoding([span - 1, span, span + 1, 2 * span - 1])
    prefill = Problem([(0, 3, span - 2), (3, 3, span - 1)], 6)
    assert decode.error(decode.decode("xla")) < 1e-5
    assert prefill.error(prefill.prefill("xla")) < 1e-5


def test_each_prefill_head_meets_its_own_keys(kernels):
    problem = Problem([(0, 37, 0)], 37, group=3, kv_heads=2, dtype=F16, stored=E5M2)
    assert problem.error(problem.prefill(kernels)) < BOUND


def test_scores_whose_exponential_overflows_float32(kernels):
    prefill, decode = Problem([(0, 128, 384)], 128, sharpness=30), Problem.decoding([900], group=4, sharpness=30)
    assert prefill.error(prefill.prefill(kernels)) < BOUND
    assert decode.error(decode.decode(kernels)) < BOUND


def test_nan_in_one_sequence_does_not_reach_its_neighbours(kernels):
    problem = Problem([(0, 9, 0), (9, 9, 0), (18, 9, 0)], 27)
    nan = np.full((1, 1, 128), np.nan, np.float32)
    problem.cache = write_pages(problem.cache, nan, nan, problem.table[1, :1], np.array([0]), nan)
    out = problem.prefill(kernels)
    assert np.isnan(out[9:18]).all()
    assert problem.error(out, rows=slice(0, 3, 2)) < BOUND


def test_tables_out_of_range_are_clipped(kernels):
    problem = Problem([(0, 20, 236)], 20)
    q, cache, wild, one = problem.q, problem.cache, np.array([[-1, 99]]), np.array([1])
    problem.table = np.array([[0, 1]])
    assert problem.error(paged_prefill(q, cache, wild, -one, 999 * one, 236 * one, kernels=kernels)) < BOUND
    expected = attention(q[:1], *stored_contents(cache, problem.table[0], 256))
    out = paged_decode(q[:1], cache, wild, 999 * one, kernels=kernels)
    assert np.linalg.norm(out - expected) < BOUND * np.linalg.norm(expected)


@pytest.mark.interpreted
@needs_pallas
@pytest.mark.filterwarnings("ignore:.* encountered in matmul")
@pytest.mark.parametrize("stored", [BF16, E4M3])
def test_what_a_page_holds_past_its_last_token_changes_no_bit(stored, monkeypatch):
    """wgmma takes whole pages, so unwritten keys do overflow their own scores, which a select then replaces."""
    rng, matmul, finite = np.random.default_rng(0), np.matmul, []
    q, k, v = rng.normal(size=(3, 5, 1, 128)).astype(BF16)
    table, zero, five = np.zeros((1, 1), np.int32), np.zeros(1, np.int32), np.full(1, 5, np.int32)

    def watched(*operands, **options):
        result = matmul(*operands, **options)
        finite.append(np.isfinite(result).all())
        return result

    def attend(fill):
        finite.clear()
        cache = jax.tree.map(fill, empty_pages(1, 1, 128, stored))
        cache = write_pages(cache, k, v, np.zeros(5, np.int32), np.arange(5))
        with race_free():
            prefill = paged_prefill(q, cache, table, zero, five, zero, kernels="pallas")
            results = jax.device_get((prefill, paged_decode(q[4:], cache, table, five, kernels="pallas")))
        return np.concatenate(results), all(finite)

    monkeypatch.setattr(np, "matmul", watched)
    clean, clean_was_finite = attend(lambda zeros: zeros)
    dirty, dirty_was_finite = attend(
        lambda x: jnp.asarray(np.frombuffer(rng.bytes(x.nbytes), x.dtype).reshape(x.shape))
    )
    assert (clean_was_finite, dirty_was_finite) == (True, False)
    assert clean.tobytes() == dirty.tobytes()


@pytest.mark.parametrize(("dtype", "stored", "bound"), [(F32, F32, 1e-5), (BF16, jnp.float8_e4m3fnuz, BOUND)])
def test_formats_that_only_xla_takes(dtype, stored, bound):
    options = {"group": 3, "kv_heads": 2, "dtype": dtype, "stored": stored}
    prefill, decode = Problem(PACKED, 397, **options), Problem.decoding(EDGES, **options)
    assert prefill.error(prefill.prefill("auto")) < bound
    assert decode.error(decode.decode("auto")) < bound


def test_whole_sequences_longer_than_a_tile():
    random = np.random.RandomState(0)
    q, k, v = (random.randn(2, 300, heads, DIM).astype(np.float32) for heads in (HEADS, KV_HEADS, KV_HEADS))
    np.testing.assert_allclose(jax.jit(xla.causal_attention)(q, k, v), list(map(attention, q, k, v)), atol=1e-5)


@pytest.mark.parametrize("sparse", [False, True])
def test_packed_sequences_have_the_outputs_and_gradients_of_their_own(sparse):
    """The third starts exactly one tile before a tile that it reaches, and the fifth a token earlier than that."""
    lengths, random = [100, 28, 200, 55, 200, 70], np.random.RandomState(0)
    q, k, v = (random.randn(1, 653, heads, DIM).astype(np.float32) for heads in (HEADS, KV_HEADS, KV_HEADS))
    positions, edges = np.concatenate(list(map(np.arange, lengths)))[None], np.cumsum(lengths)[:-1]
    # Each token's own block, and no other.
    blocks = [np.tile(positions[..., None, None] // 128, (KV_HEADS, 1))] * sparse

    def alone(*whole):
        parts = (jnp.split(x, edges, 1) for x in (*whole, *blocks))
        return jnp.concatenate(list(map(xla.causal_attention, *parts)), 1)

    def with_gradients(function):
        out, pull_back = jax.vjp(jax.jit(function), q, k, v)
        return out, *pull_back(q)

    found = with_gradients(lambda *whole: xla.causal_attention(*whole, *blocks, positions=positions))
    for actual, expected in zip(found, with_gradients(alone), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_token_with_no_page_is_not_written():
    ones, nowhere = jnp.ones((1, KV_HEADS, DIM)), jnp.array([-1])
    assert not write_pages(empty_pages(2, KV_HEADS, DIM, F32), ones, ones, nowhere, nowhere).keys.any()


@gpu_forms()
def print_errors():
    for dtype, stored in [(BF16, BF16), (F16, F16), (BF16, E4M3), (F16, E5M2)]:
        prefill = Problem(PACKED, 397, dtype=dtype, stored=stored)
        decode = Problem.decoding(EDGES, group=6, dtype=dtype, stored=stored)
        errors = [prefill.error(prefill.prefill(choice)) for choice in ("xla", "pallas")]
        errors += [decode.error(decode.decode(choice)) for choice in ("xla", "pallas")]
        print("", jnp.dtype(dtype), jnp.dtype(stored), *(f"{error:.1e}" for error in errors), "", sep=" | ")


if __name__ == "__main__":
    print_errors()
