import jax
import numpy as np
import pytest
import scipy.stats

from minimax_jax import InputError, sample
from minimax_jax.engine import sampler
from tests.pallas_kernels.forms import gpu_forms

KEY = jax.random.key(0)
LOGITS = np.random.RandomState(0).randn(12).astype(np.float32) * 1.5
DRAWS = 20_000


def by_sorting(temperature=1.0, top_p=1.0, top_k=0, min_p=0.0, logits=LOGITS):
    p = np.exp(np.float64(logits) / temperature)
    p[p < min_p * p.max()] = 0
    order = np.argsort(-p)
    p[order[top_k if top_k > 0 else len(p) :]] = 0
    p[order[(np.cumsum(p[order]) - p[order]) / p.sum() >= top_p]] = 0
    return p / p.sum()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.5},
        {"top_k": 1},
        {"top_k": 4},
        {"top_k": 1000},
        {"top_p": 1e-9},
        {"top_p": 0.8},
        {"min_p": 0.15},
        {"min_p": 1.0},
        {"temperature": 1.7, "top_k": 7, "top_p": 0.85, "min_p": 0.05},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(options):
    counts = np.bincount(sample(np.tile(LOGITS, (DRAWS, 1)), KEY, **options), minlength=len(LOGITS))
    expected = by_sorting(**options)
    assert np.array_equal(counts > 0, expected > 0)
    assert np.all(abs(counts - DRAWS * expected) <= 4.5 * np.sqrt(DRAWS * expected * (1 - expected)) + 1e-6)


WIDE = np.random.RandomState(1).randn(700).astype(np.float32)
FILTERS = [(0, 1.0), (40, 0.95), (64, 1.0), (65, 1.0), (200, 0.3), (0, 0.1), (0, 0.9)]


def test_the_gpus_form_keeps_the_tokens_that_sorting_does_and_finds_the_same_best():
    logits = np.tile(np.concatenate([WIDE, WIDE[:99] + 1e-3]), (len(FILTERS), 1))
    top_k, top_p = np.array(FILTERS).T
    with gpu_forms():
        kept = jax.jit(sampler.truncate)(logits, sampler.Options.spread(len(logits), 1.0, top_p, top_k, 0.0))
        values, tokens = jax.jit(sampler.best_tokens, static_argnums=1)(logits[:1], 3)
    expected = [by_sorting(top_k=k, top_p=p, logits=logits[0]) > 0 for k, p in FILTERS]
    np.testing.assert_array_equal(np.isfinite(kept), expected)
    assert tokens[0].tolist() == np.argsort(-logits[0])[:3].tolist()
    np.testing.assert_array_equal(values[0], logits[0, tokens[0]])


@pytest.mark.parametrize(("top_k", "top_p"), FILTERS)
def test_draws_from_a_vocabulary_wider_than_the_shortlist_and_than_a_group(top_k, top_p):
    counts = np.bincount(sample(np.tile(WIDE, (DRAWS, 1)), KEY, top_k=top_k, top_p=top_p), minlength=len(WIDE))
    expected = DRAWS * by_sorting(top_k=top_k, top_p=top_p, logits=WIDE)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-4


def test_a_row_draws_the_same_whether_or_not_its_neighbours_need_the_whole_vocabulary():
    logits, top_k = np.tile(WIDE, (300, 1)), np.full(300, 40)
    alone = sample(logits, KEY, top_k=top_k, top_p=0.8)
    top_k[0] = 500
    np.testing.assert_array_equal(sample(logits, KEY, top_k=top_k, top_p=0.8)[1:], alone[1:])


def test_each_row_has_its_own_options_under_jit():
    temperature, top_k = np.tile([0.0, 1e-30, 50.0, 50.0], 100), np.tile([0, 0, 1, 3], 100)
    tokens = np.asarray(jax.jit(sample)(np.tile(LOGITS, (400, 1)), KEY, temperature, top_k=top_k)).reshape(100, 4)
    best = np.argsort(-LOGITS).tolist()
    assert [set(column) for column in tokens.T] == [{best[0]}] * 3 + [set(best[:3])]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_with_no_usable_logits_gives_minus_one(temperature):
    logits = np.array([[-np.inf, 3], [np.nan, 3], [np.inf, 3], [-np.inf, -np.inf]])
    assert sample(logits, KEY, temperature, top_k=2, top_p=0.9).tolist() == [1, -1, -1, -1]


def test_bad_arguments_are_refused():
    with pytest.raises(InputError, match="top_p"):
        sample(LOGITS[None], KEY, top_p=0)
    with pytest.raises(InputError, match="one value for each of 1 rows"):
        sample(LOGITS[None], KEY, temperature=np.ones(3))
    with pytest.raises(InputError, match=r"\[batch, vocab\]"):
        sample(LOGITS, KEY)
