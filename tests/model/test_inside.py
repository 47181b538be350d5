"""Masks, a caller's mesh, and what the layers find on the way."""

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import minimax_jax
from minimax_jax import InputError, intermediates, token_logprobs
from minimax_jax.model.weights import named_weights
from tests import tiny
from tests.support import exhaustive
from tests.training.helpers import QUICK

TOKENS = tiny.reference("m3")[0][None, :48]


@pytest.fixture(scope="module")
def m3(checkpoint):
    return minimax_jax.load(checkpoint("m3"), **QUICK)


@pytest.mark.parametrize("name", ["hybrid", "m3"])
def test_padding_on_the_left_on_the_right_or_within_changes_nothing(checkpoint, name):
    model, (tokens, expected) = minimax_jax.load(checkpoint(name), **QUICK), tiny.reference(name)
    places = np.arange(56)
    mask = np.array([places >= 11, places < 40, (places > 5) & (places % 7 > 0), places < 0])
    padded = np.where(mask, tokens[mask.cumsum(1) - 1], -1)
    logits = np.asarray(model(padded, attention_mask=mask.astype(int)))
    logprobs = np.pad(jax.jit(token_logprobs)(model, padded, attention_mask=mask), [(0, 0), (1, 0)])
    exact = np.append(0, log_softmax(expected, -1)[np.arange(149), tokens[1:]])
    for row, kept in enumerate(mask):
        np.testing.assert_allclose(logits[row, kept], expected[: kept.sum()], atol=1e-4)
        np.testing.assert_allclose(logprobs[row, kept], exact[: kept.sum()], atol=1e-4)
    assert not logits[~mask].any()
    assert not logprobs[~mask].any()


def test_hidden_states_experts_and_blocks_come_out_under_jit(m3):
    logits, (hidden, experts, blocks) = jax.jit(intermediates, static_argnums=2)(m3, TOKENS, (0, 3))
    np.testing.assert_allclose(logits[0], tiny.reference("m3")[1][:48], atol=1e-4)
    np.testing.assert_array_equal(hidden[0, :, 0], m3.embed_tokens.weight[...][TOKENS[0]])
    np.testing.assert_allclose(m3.norm(hidden[0, :, 1]) @ m3.lm_head.weight[...].T, logits[0], atol=1e-4)
    assert (experts.shape, blocks.shape) == ((1, 48, 2, 2), (1, 48, 2, 2, 4))
    assert (blocks[0].max(-1) == (np.arange(48) // 8)[:, None, None]).all()
    assert len(np.unique(np.asarray(blocks[0, 40:]).reshape(-1, 4), axis=0)) > 2


def test_replayed_experts_are_used_and_the_router_keeps_its_gradient(m3):
    own = np.asarray(intermediates(m3, TOKENS)[1].routed_experts)
    other = np.where(np.arange(48)[:, None, None] < 30, -1, (own + 1) % 4)

    @nnx.jit
    def run(model, experts):
        def total(model):
            return (logprobs := token_logprobs(model, TOKENS, routed_experts=experts)).sum(), logprobs[0]

        gradients, logprobs = nnx.grad(total, has_aux=True)(model)
        return logprobs, gradients.layers[1].block_sparse_moe.gate.weight[...]

    free, same, changed = (run(m3, each[:, :-1]) for each in (np.full_like(own, -1), own, other))
    np.testing.assert_allclose(free[0], token_logprobs(m3, TOKENS)[0], atol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, same, free)
    assert np.abs(free[1]).max() > 0.1
    assert (np.abs(changed[0] - free[0]) > 1e-4).tolist() == [False] * 30 + [True] * 17


def test_nnx_capture_gives_them_and_leaves_the_model_whole(checkpoint):
    model = minimax_jax.load(checkpoint("m3"), **QUICK)
    structure, expected = jax.tree.structure(model), intermediates(model, TOKENS, range(4))
    logits, state = nnx.capture(model, nnx.Intermediate)(TOKENS)
    np.testing.assert_array_equal(logits, expected[0])
    for name, value in expected[1]._asdict().items():
        np.testing.assert_array_equal(state[name].get_value()[0], value)
    assert nnx.capture(token_logprobs, nnx.Intermediate, method_outputs=nnx.Intermediate)(model, TOKENS)[0].any()
    assert jax.tree.structure(model) == structure
    with pytest.raises(InputError):
        nnx.capture(model, nnx.Intermediate)([[999]])
    np.testing.assert_array_equal(model(TOKENS), logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m2", *exhaustive("hybrid", "m3")])
def test_two_data_shards_of_four_devices_give_one_devices_loss_and_gradients(checkpoint, name, record_property):
    mesh = jax.make_mesh((2, 4), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    tokens = np.random.RandomState(0).randint(0, 256, (4, 40))
    mask = np.arange(40) >= np.array([[0], [9], [30], [2]])
    step = nnx.jit(nnx.value_and_grad(lambda model, tokens: minimax_jax.loss(model, tokens, attention_mask=mask)))
    right, expected = step(minimax_jax.load(checkpoint(name), **QUICK), tokens)
    with jax.set_mesh(mesh):
        model = minimax_jax.load(checkpoint(name), dtype="float32", mesh=mesh)
        loss, found = step(model, jax.device_put(tokens, jax.P("data")))
    errors = [
        np.abs(np.asarray(a[...]) - np.asarray(b[...])).max()
        for a, b in zip(*(named_weights(each).values() for each in (found, expected)), strict=True)
    ]
    record_property("largest error", float(max(errors)))
    assert max(*errors, abs(float(loss) - float(right))) < 1e-5
    assert model.mesh.shape["data"] == 2


def test_a_mesh_of_explicit_axes_may_hold_the_tokens_but_not_be_current(checkpoint):
    mesh, (tokens, expected) = jax.make_mesh((2, 1), ("data", "model")), tiny.reference("m2")
    model = minimax_jax.load(checkpoint("m2"), dtype="float32", mesh=mesh)
    rows = jax.device_put(np.stack([tokens[:9]] * 2), jax.NamedSharding(mesh, jax.P("data")))
    np.testing.assert_allclose(np.asarray(model(rows))[1], expected[:9], atol=1e-4)
    with jax.set_mesh(mesh), pytest.raises(InputError, match=r"AxisType\.Auto"):
        model(rows)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(TOKENS, attention_mask=np.ones((1, 48, 48), bool)), r"must be bool\[1, 48\]"),
        (lambda model: model(TOKENS, routed_experts=np.zeros((1, 48, 3, 2), int)), r"integers \[1, 48, 2, 2\]"),
        (lambda model: model(TOKENS, routed_experts=np.full((1, 48, 2, 2), 255, "u1")), "Pad it with -1"),
        (lambda model: intermediates(model, TOKENS, [4]), "from 0 to 3"),
        (lambda model: minimax_jax.load(model.origin.place, mesh=jax.make_mesh((2, 2), ("x", "data"))), "come before"),
    ],
)
def test_mistakes_are_named(m3, call, message):
    with pytest.raises(InputError, match=message):
        call(m3)
