import functools

import jax
import numpy as np
import pytest

from minimax_jax import InputError, decode_step, generate, init_cache, load, prefill, sample
from tests import tiny
from tests.support import compilations, greedy, random_prompts, small_llm, token_ids

KEY = jax.random.key(0)
LENGTHS = np.array([125, 1, 40])
PROMPTS = random_prompts(LENGTHS)
# Padding may hold anything.
TOKENS = np.array([prompt["prompt_token_ids"] + [-100] * (125 - n) for prompt, n in zip(PROMPTS, LENGTHS, strict=True)])


@pytest.fixture(scope="module")
def model(checkpoint):
    return load(checkpoint("hybrid"), dtype="float32", tensor_parallel_size=1)


@pytest.mark.parametrize("name", ["hybrid", "m2-fp8"])
def test_jitted_on_four_devices_both_loops_give_the_engines_tokens(checkpoint, name):
    expected = token_ids(small_llm(checkpoint(name)).generate(PROMPTS, greedy(12)))
    model = load(checkpoint(name), dtype="float32", tensor_parallel_size=4)

    whole = jax.jit(functools.partial(generate, max_new_tokens=12, stop_token_ids=()))
    tokens, lengths = whole(model, TOKENS, LENGTHS, KEY, temperature=0.0)
    assert (tokens.tolist(), lengths.tolist()) == (expected, [12] * 3)

    @functools.partial(jax.jit, donate_argnums=2)
    def step(model, logits, cache):
        token = sample(logits, KEY, temperature=0.0)
        return token, *decode_step(model, cache, token)

    logits, cache = jax.jit(lambda model: prefill(model, init_cache(model, 3, 140), TOKENS, LENGTHS))(model)
    token, logits, cache = step(model, logits, cache)
    columns = [token]
    with compilations() as compiled:
        for _ in range(11):
            token, logits, cache = step(model, logits, cache)
            columns.append(token)
    assert np.transpose(columns).tolist() == expected
    assert not compiled
    assert jax.tree.leaves(cache.layers[-1])[0].addressable_shards[0].data.shape[2] == 1  # Of two KV heads.


def test_each_row_stops_at_its_own_stop_token(model):
    full = generate(model, TOKENS, LENGTHS, KEY, 12, stop_token_ids=(287, 287))[0].tolist()
    stops = (full[0][3], full[2][7])
    tokens, lengths = generate(model, TOKENS, LENGTHS, KEY, 12, stop_token_ids=stops)
    for row, stopped, length in zip(full, tokens.tolist(), lengths.tolist(), strict=True):
        assert length == next((i + 1 for i, token in enumerate(row) if token in stops), 12)
        assert stopped == row[:length] + [0] * (12 - length)

    drawn = [
        generate(model, TOKENS, LENGTHS, jax.random.key(i), 12, stop_token_ids=stops, temperature=1.0)
        for i in (1, 1, 2)
    ]
    assert drawn[0][0].tolist() == drawn[1][0].tolist() != drawn[2][0].tolist()


def test_padding_and_chunking_leave_one_state(model):
    """Thirteen tokens go in padded, and as 5 + 1 + 7 with pauses in which the row is given none."""
    tokens, expected = tiny.reference("hybrid")
    cache, fed = init_cache(model, 2, 16), 0
    for first, count in [(13, 5), (0, 1), (0, 0), (0, 7)]:
        logits, cache = prefill(model, cache, np.stack([tokens[:16], tokens[fed : fed + 16]]), [first, count])
        fed += count
    np.testing.assert_allclose(logits[1, :260], expected[12, :260], atol=1e-4)
    assert np.isneginf(logits[1, 260:]).all()
    assert np.isnan(logits[0]).all()
    assert cache.lengths.tolist() == [13, 13]
    for pool in cache.layers[:3]:
        np.testing.assert_allclose(pool[0], pool[1], atol=1e-4)


def test_under_jit_a_bad_row_gets_nan_for_good_and_spoils_no_other(model):
    tokens = np.array([[1, 2, 3, 4], [1, 999, 3, 4], [1, 2, 3, 4]])
    logits, cache = jax.jit(prefill)(model, init_cache(model, 3, 4), tokens, np.array([3, 3, 4]))
    assert np.isnan(logits).any(axis=1).tolist() == [False, True, False]
    logits, cache = jax.jit(decode_step)(model, cache, np.array([1, 1, 1]))
    assert np.isnan(logits).any(axis=1).tolist() == [False, True, True]
    assert np.isnan(jax.jit(type(model).__call__)(model, tokens)).any(axis=(1, 2)).tolist() == [False, True, False]


def test_bad_values_that_are_known_raise(model):
    cache = init_cache(model, 1, 2)
    for call, message in [
        (lambda: model([[288]]), "Token id 288"),
        (lambda: model([1, 2]), "2-dimensional"),
        (lambda: model([[1, 2], [3]]), "different lengths"),
        (lambda: init_cache(model, 0, 8), "batch_size"),
        (lambda: prefill(model, cache, [[1, 2, 3]], [3]), "max_length=2"),
        (lambda: prefill(model, cache, [[1]], [2]), "padded length 1"),
        (lambda: prefill(model, cache, [[1]], [1, 1]), "one integer for each of 1 rows"),
        (lambda: prefill(model, cache, [[1]], [0]), "row 0 is empty"),
        (lambda: decode_step(model, cache, [1, 2]), "batch_size=1"),
        (lambda: generate(model, [[1]], [1], KEY, 0), "max_new_tokens"),
        (lambda: generate(model, [[1]], [1], KEY, temperature=-1), "temperature"),
        (lambda: generate(model, [[1]], [1], KEY, stop_token_ids=[500]), "Token id 500"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_the_lowered_program_does_not_grow_with_the_weights(model, tmp_path):
    wide = load(
        tiny.write_checkpoint(tmp_path, "hybrid", intermediate_size=4800), dtype="float32", tensor_parallel_size=1
    )
    small, large = (len(jax.jit(generate).lower(each, TOKENS, LENGTHS, KEY).as_text()) for each in (model, wide))
    assert large < 1.02 * small


@pytest.mark.parametrize(("name", "kv_cache_dtype"), [("hybrid", "auto"), ("m3", "fp8")])
def test_a_cache_is_reordered_repeated_and_cut_by_its_first_axis(checkpoint, name, kv_cache_dtype):
    model = load(checkpoint(name), dtype="float32", tensor_parallel_size=2)
    tokens, lengths = np.random.RandomState(0).randint(0, 256, (3, 300)), np.array([300, 129, 260])
    _, cache = prefill(model, init_cache(model, 3, 310, kv_cache_dtype=kv_cache_dtype), tokens, lengths)
    expected, _ = decode_step(model, cache, tokens[:, 0])
    for order in map(np.array, ([2, 0, 0], [1, 2, 1, 0])):
        found, _ = decode_step(model, jax.tree.map(lambda x, order=order: x[order], cache), tokens[order, 0])
        np.testing.assert_allclose(found, expected[order], atol=1e-4)
