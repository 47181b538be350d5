"""The model and the functional layer on a mesh of several groups."""

import jax
import numpy as np
import pytest
from flax import nnx

import minimax_jax
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.weights import named_weights
from tests import tiny
from tests.support import exhaustive

TOKENS = np.random.RandomState(0).randint(0, 256, (3, 21))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """An M3 whose dense and shared MLPs are wide enough to be split over six devices."""
    widths = {"dense_intermediate_size": 384, "shared_intermediate_size": 384}
    return tiny.write_checkpoint(tmp_path_factory.mktemp("wide"), "m3", **widths)


def load(folder, groups=1, size=1):
    return minimax_jax.load(folder, dtype="float32", data_parallel_size=groups, tensor_parallel_size=size)


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "size"), [(3, 2), *exhaustive((2, 4))])
def test_the_loss_and_its_gradients_are_one_devices(wide, groups, size):
    mask, gradients = TOKENS[:2] % 3 > 0, nnx.jit(nnx.value_and_grad(minimax_jax.loss))
    (loss, found), (right, expected) = (gradients(load(wide, *on), TOKENS[:2], mask) for on in [(groups, size), ()])
    assert abs(float(loss) - float(right)) < 1e-5
    for name, wanted in named_weights(expected).items():
        own, extra = np.split(named_weights(found)[name][...], [wanted.shape[0]])
        np.testing.assert_allclose(own, wanted[...], atol=1e-5, err_msg=name)
        assert not extra.any()


def test_groups_hold_one_copy_of_the_mlps_and_share_out_experts_that_do_not_divide(wide):
    held, whole = (named_weights(load(wide, *on)) for on in [(3, 2), ()])
    shares = {name: bytes_per_device(held[name]) / bytes_per_device(whole[name]) for name in whole}
    moe = "layers.1.block_sparse_moe"
    assert shares["layers.0.mlp.up_proj.weight"] == shares[f"{moe}.shared_experts.down_proj.weight"] == 1 / 6
    assert shares["layers.0.self_attn.q_proj.weight"] == 1 / 2
    assert shares[f"{moe}.experts.w1.weight"] == 1 / 4


@pytest.mark.parametrize("name", ["m2-fp8", *exhaustive("m3-nvfp4", "dense")])
def test_quantized_or_lone_experts_over_three_groups(checkpoint, name):
    model, (tokens, expected) = load(checkpoint(name), 3, 2), tiny.reference(name)
    np.testing.assert_allclose(model(tokens[None, :40])[0], expected[:40], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_each_group_generates_from_its_own_rows(wide):
    lengths, key = np.array([21, 4, 13]), jax.random.key(0)
    model, alone = load(wide, 3, 2), load(wide)
    found, expected = (minimax_jax.generate(each, TOKENS, lengths, key, 6) for each in (model, alone))
    np.testing.assert_array_equal(found[0], expected[0])
    cache = minimax_jax.init_cache(model, 6, 64)
    assert {shard.data.shape[0] for array in jax.tree.leaves(cache) for shard in array.addressable_shards} == {2}
    with pytest.raises(minimax_jax.InputError, match="4 rows does not divide among data_parallel_size=3"):
        minimax_jax.init_cache(model, 4, 64)
