"""One suite for the XLA version and the kernels, at the released head and block sizes, against float64."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dispatch
from pallas_kernels.attention import PAGE_SIZE, empty_pages
from pallas_kernels.attention import tiles as paged_tiles
from pallas_kernels.sparse import select_blocks, sparse_attention
from pallas_kernels.sparse.tiles import TILES
from tests.interpreter import needs_pallas, race_free
from tests.pallas_kernels.forms import gpu_forms
from tests.pallas_kernels.paged import attention, random_contents, scattered_cache, stored_contents
from tests.pallas_kernels.sparse.test_sparse import best_blocks

DIM = 128
BF16, F16, E4M3, E5M2 = jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2
both = pytest.mark.parametrize(
    "kernels", ["xla", pytest.param("pallas", marks=[pytest.mark.interpreted, needs_pallas])]
)


@pytest.fixture(autouse=True, scope="module")
def _small_gpu():
    """So that small inputs are split every way that large ones are, and blocks meet several tiles, runs and pages."""
    with pytest.MonkeyPatch.context() as patch:
        sizes = {"select_prefill_pages": 3, "select_decode_pages": 1, "prefill_tokens": 16}
        for name, value in sizes.items():
            patch.setattr(TILES, name, value)
        patch.setattr(dispatch, "multiprocessors", lambda: 3)
        patch.setattr(paged_tiles.TILES, "decode_blocks", lambda itemsize: 8)
        jax.clear_caches()
        yield
    jax.clear_caches()


def run(op, kernels, *args, **options):
    with race_free() if kernels == "pallas" else contextlib.nullcontext():
        return np.asarray(op(*args, kernels=kernels, **options))


def rounded(x, dtype):
    return np.asarray(x).astype(dtype).astype(np.float32)


def decoding(totals):
    totals = np.array(totals)
    return np.array([np.arange(len(totals)), totals > 0, np.maximum(totals - 1, 0)])


def live_tokens(spans):
    """Each one's place, row and position."""
    return [(start + i, row, context + i) for row, (start, n, context) in enumerate(spans.T) for i in range(n)]


def relative_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=(-2, -1)) / np.linalg.norm(expected, axis=(-2, -1))


SELECTIONS = {
    # Three heads do not divide a tile. One row crosses the budget. One has two tiles, crosses into a new block, and is
    # long enough that each stretch has more pages than places to keep them.
    "prefill": (
        (72, 3, BF16),
        np.array([[1, 4, 4, 20, 70], [2, 0, 13, 47, 1], [0, 0, 1018, 6380, 127]]),
        {"top_blocks": 8, "init_blocks": 1, "local_blocks": 2},
    ),
    # The last row has more slots than one list holds.
    "decode": ((7, 2, F16), decoding([0, 1, 128, 129, 2048, 2049, 70 * 128 + 5]), {"top_blocks": 16}),
}


def draw_scores(kind, random, *shape):
    if kind == "negative":  # so that a padding of zeros would win
        return np.abs(random.randn(*shape)) * (1 if shape[1] == 1 else -1)
    # Most products are zeros of either sign, and the rest are small whole numbers.
    return random.choice([-1.0, 1.0], shape) * (random.rand(*shape) < (0.004 if shape[1] == 1 else 0.02))


@both
@pytest.mark.parametrize(("phase", "kind"), [("prefill", "negative"), ("prefill", "tied"), ("decode", "tied")])
def test_selection_equals_a_sort(phase, kind, kernels):
    (tokens, heads, dtype), spans, rule = SELECTIONS[phase]
    random = np.random.RandomState(0)
    sequences = [
        each._replace(index_k=rounded(draw_scores(kind, random, *each.index_k.shape), dtype))
        for each in random_contents(random, spans[1] + spans[2], DIM, kv_heads=1)
    ]
    index_q, expected = np.full((tokens, heads, DIM), np.nan), np.full((tokens, heads, rule["top_blocks"]), -1)
    for token, row, position in live_tokens(spans):
        index_q[token] = rounded(draw_scores(kind, random, 1, heads, DIM), dtype)
        expected[token] = [best_blocks(x, sequences[row].index_k, position, PAGE_SIZE, **rule) for x in index_q[token]]
    cache, table = scattered_cache(sequences, dtype, index_dtype=dtype, width=72)
    np.testing.assert_array_equal(
        run(select_blocks, kernels, index_q.astype(dtype), cache, table, *spans, **rule), expected
    )


# Two chunks, which a row straddles. Two rows cross into a new block.
PREFILL = 26, np.array([[1, 3, 3, 9], [1, 0, 4, 17], [0, 0, 126, 505]])
DECODE = 6, decoding([0, 1, 127, 128, 129, 700])


def attention_problem(tokens, spans, group, dtype, stored, kv_heads=2, chosen=4):
    """Arguments and the right output. Lists are shuffled, with padding anywhere and blocks in the future."""
    random = np.random.RandomState(0)
    totals = spans[1] + spans[2]
    sequences = random_contents(random, totals, DIM, kv_heads=kv_heads)
    for each in sequences:
        each.v[:] *= np.exp(random.randn(len(each.v), kv_heads, 1))  # so that FP8's scales matter
    cache, table = scattered_cache(sequences, stored, width=7)
    contents = [stored_contents(cache, pages, total) for pages, total in zip(table, totals, strict=True)]
    q, expected = np.full((tokens, kv_heads * group, DIM), np.nan), np.zeros((tokens, kv_heads * group, DIM))
    blocks = random.rand(tokens, kv_heads, 7).argsort()[..., :chosen] - 1
    blocks[blocks == 5] = np.iinfo(np.int32).max
    for index, (token, row, position) in enumerate(live_tokens(spans)):
        own = position // PAGE_SIZE
        if own not in blocks[token, 0]:
            blocks[token, 0, index % chosen] = own
        if index == 1:
            blocks[token, 1:] = -1
        q[token] = rounded(random.randn(*q.shape[1:]), dtype)
        # Scores far beyond the range of exp. They would magnify the rounding of scaled FP8 keys to 16 bits as much.
        if index == 4 and stored == dtype:
            q[token] *= 64
        allowed = (blocks[token, :, :, None] == np.arange(position + 1) // PAGE_SIZE).any(1)
        with np.errstate(invalid="ignore"):
            out = attention(q[token, None], *(x[: position + 1] for x in contents[row]), allowed[None])[0]
        expected[token] = np.where(allowed.any(1).repeat(group)[:, None], out, 0)
    starts, lengths, context = spans
    too_long = lengths + 1000 * (starts + lengths == tokens)  # Tokens past the end of q must be left out.
    return (q.astype(dtype), cache, blocks, table, starts, too_long, context), expected


ATTENTIONS = {
    "prefill, bfloat16": (*PREFILL, 16, BF16, BF16),
    "prefill, bfloat16 and e4m3": (*PREFILL, 3, BF16, E4M3),
    "prefill, float16": (*PREFILL, 8, F16, F16, 3),  # Three KV heads make one chunk, of several windows.
    "decode, bfloat16": (*DECODE, 16, BF16, BF16),
    "decode, float16 and e5m2": (*DECODE, 3, F16, E5M2),
}


@both
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_sees_the_chosen_blocks_and_nothing_else(name, kernels):
    arguments, expected = attention_problem(*ATTENTIONS[name])
    out, live = run(sparse_attention, kernels, *arguments), expected.any((1, 2))
    assert relative_errors(out[live], expected[live]).max() < 0.005
    assert not out[~expected.any(2)].any()


@needs_pallas
@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("select", {"dim": 64}, "index heads 128 wide"),
        ("select", {"heads": 65}, "at most 64 index heads"),
        ("select", {"top_blocks": 33}, "at most 32 blocks"),
        ("select", {"dtype": F16}, "both bfloat16 or both float16"),
        ("select", {"block_size": 64}, "blocks of 128"),
        ("attend", {"heads": 17}, "at most 16 query heads"),
        ("attend", {"dtype": jnp.float32}, "float32"),
        ("attend", {"block_size": 64}, "blocks of 128"),
    ],
)
def test_the_kernels_name_what_they_cannot_take(op, changes, message):
    def call(kernels, dim=DIM, heads=1, dtype=BF16, **options):
        q, cache = jnp.zeros((1, heads, dim), dtype), empty_pages(1, 1, dim, BF16, index_dim=dim)
        tables = np.zeros((1, 1), int), *np.zeros((3, 1), int)
        if op == "select":
            return select_blocks(q, cache, *tables, kernels=kernels, **options)
        return sparse_attention(q, cache, np.zeros((1, 1, 1), int), *tables, kernels=kernels, **options)

    jax.eval_shape(functools.partial(call, "auto", **changes))
    with pytest.raises(dispatch.Unsupported, match=message):
        call("pallas", **changes)


@gpu_forms()
def print_errors():
    for name, problem in ATTENTIONS.items():
        arguments, expected = attention_problem(*problem)
        live = expected.any((1, 2))
        errors = (
            relative_errors(run(sparse_attention, k, *arguments)[live], expected[live]) for k in ("xla", "pallas")
        )
        print(f"| {name} |", *(f"{error.max():.1e} |" for error in errors))


if __name__ == "__main__":
    print_errors()
