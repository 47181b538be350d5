"""A faulty draft still gives the right reply, so the drafts themselves are compared with references."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimax_jax.engine.speculation import layers
from minimax_jax.engine.speculation.ngram import Ngram
from minimax_jax.engine.speculation.proposer import Anchors
from minimax_jax.model.sharding import partition
from minimax_jax.model.weights import per_device
from tests import tiny
from tests.engine.speculation.scripting import script
from tests.pallas_kernels.forms import gpu_forms
from tests.support import exhaustive, greedy
from tests.tiny_drafts import ANCHORS, LENGTH, PROMPT, TARGETS


@functools.partial(jax.jit, static_argnums=(0, 1))
def draft_logits(mesh, specs, modules, cache, anchors):
    def local(modules, cache, anchors):
        with mock.patch.object(layers, "best_token", wraps=layers.best_token) as spy:
            modules[0].propose(cache, modules[1], anchors, LENGTH)
        return jnp.concatenate([call.args[0] for call in spy.call_args_list])

    return per_device(modules, mesh, local, (specs, jax.P()), partition((None, "vocab")))(cache, anchors)


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("eagle3", 4),
        ("eagle3-norms", 1),
        ("eagle3-speculators", 1),
        ("dspark", 1),
        *exhaustive(("eagle3", 1), ("dspark", 4)),
    ],
)
def test_a_draft_has_the_references_logits_however_the_sequence_came_to_its_position(engine, name, devices):
    """Through prompts' chunks, accepted and rejected drafts, a fork, and a page that another prompt left."""
    llm, stored = engine(TARGETS[name], name, devices), np.load(tiny.DATA / "drafts.npz")
    runner, tokens, seen = llm._engine.runner, stored[f"{name} tokens"].tolist(), []
    programs = runner.programs.drafting
    modules, mesh = jax.tree.unflatten(programs.structure, programs.weights), programs.weights[0].sharding.mesh
    specs = jax.tree.map(lambda array: array.sharding.spec, runner.programs.state.drafting)

    def check_and_draft(sequence, position):
        if position in ANCHORS and sequence.prompt == tokens[: sequence.prompt_length]:
            state, expected = runner.state, stored[name][ANCHORS.index(position)]
            latest = np.array([[tokens[position]], [position], [128 * len(sequence.pages)]], np.int32)
            anchors = Anchors(*latest[:2], np.asarray(state.page_table)[[sequence.slot]], latest[2])
            np.testing.assert_allclose(draft_logits(mesh, specs, modules, state.drafting, anchors), expected, atol=1e-4)
            best = expected.argmax(1)
            offsets = getattr(modules[0], "d2t", None)
            best += 0 if offsets is None else np.asarray(offsets[...])[best]
            assert np.asarray(state.latest.drafts)[sequence.slot].tolist() == best.tolist()
            seen.append(position)
        return [token ^ (place == {126: 1, 128: 0}.get(position)) for place, token in enumerate(tokens[position + 1 :])]

    def run(prompt, **options):
        seen.clear()
        return llm.generate({"prompt_token_ids": prompt}, greedy(141 - len(prompt), **options))[0].num_cached_tokens

    script(llm, check_and_draft)
    run(PROMPT)
    assert seen == ANCHORS
    if TARGETS[name] != "hybrid":  # which has no snapshot of its reply
        llm.reset_prefix_cache()
        run(tokens[:125])  # Its first draft crosses the page's edge.
        assert run(tokens[:129]) == 128
        assert seen == [129, 133]
    llm.reset_prefix_cache()
    run([*tokens[:128], tokens[128] ^ 1, 7])
    assert (run(tokens[:129]), seen) == (128, [129, 133])
    llm.reset_prefix_cache()
    run(tokens[:126], n=2)
    assert sorted(seen) == sorted(2 * ANCHORS[1:])


def lookup(tokens, least, most, count):
    for size in range(min(most, len(tokens) - 1), least - 1, -1):
        for start in range(len(tokens) - size):
            if tokens[start : start + size] == tokens[-size:]:
                return [*tokens[start + size :], *[-1] * count][:count]
    return [-1] * count


@pytest.mark.parametrize("for_a_gpu", [False, True])
def test_a_lookup_drafts_what_first_followed_the_longest_ending(for_a_gpu):
    table, zero = np.random.RandomState(0).permutation(20).astype(np.int32)[None], np.zeros((20, 128), np.int32)
    propose = jax.jit(lambda cache, anchors: Ngram(None, 5, 3, 7).propose(cache, None, anchors, 5)[1])
    with gpu_forms() if for_a_gpu else mock.MagicMock():
        propose = propose.lower(zero, Anchors(*zero[:2, :1], table, zero[0, :1])).compile()

    @settings(deadline=None, max_examples=300, derandomize=True)
    @given(st.integers(1, 12) | st.integers(1, 2500), st.sampled_from([1, 2, 3, 5, 40]), st.integers(0, 1000))
    def check(length, kinds, seed):
        stale = np.random.RandomState(seed).randint(kinds, size=20 * 128).astype(np.int32)
        cache, tokens = np.empty_like(zero), [*stale[: length - 1].tolist(), seed % kinds]
        cache[table[0]] = stale.reshape(20, 128)
        latest = np.array([tokens[-1:], [length - 1], [length]], np.int32)
        assert propose(cache, Anchors(*latest[:2], table, latest[2]))[0].tolist() == lookup(tokens, 3, 7, 5)

    check()
