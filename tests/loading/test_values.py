"""Models that are made, changed and saved in Python."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import minimax_jax
from convert import check_checkpoint, open_checkpoint
from minimax_jax import InputError, add_lora, load, save
from minimax_jax.model.weights import named_weights
from tests import tiny
from tests.convert.helpers import assert_same_bits, read_all
from tests.training.helpers import QUICK, merged, token_losses

KEY = jax.random.key(0)


def values(model):
    return {name: np.asarray(each.get_value()) for name, each in named_weights(model).items()}


def trained(model):
    """With its adapter's second factors no longer zero."""
    for name, each in named_weights(model).items():
        if name.endswith("lora_b"):
            each.set_value(each.get_value() + 0.1 * np.sin(np.arange(each.size, dtype="f4")).reshape(each.shape))
    return model


@pytest.mark.parametrize(("name", "groups"), [("hybrid", 3), ("m2-fp8", 1)])
def test_a_changed_model_comes_back_as_it_was_with_its_tokenizer(checkpoint, tmp_path, name, groups):
    model = load(checkpoint(name), **QUICK, data_parallel_size=groups)
    model.norm.weight[...] *= 1.001
    check_checkpoint(folder := save(model, tmp_path / "saved"))
    again = load(folder, tensor_parallel_size=1, data_parallel_size=groups)
    assert_same_bits(values(again), values(model))
    assert (again.dtype, again.stop_token_ids) == ("float32", (tiny.STOP_TOKEN,))
    assert (folder / "tokenizer.json").read_bytes() == (checkpoint(name) / "tokenizer.json").read_bytes()
    with pytest.raises(minimax_jax.CheckpointError, match="already exists"):
        save(model, folder)


def test_an_adapter_starts_as_no_change_trains_alone_and_is_saved_alone(checkpoint, tmp_path):
    base, tokens = load(checkpoint("m2-fp8"), **QUICK), tiny.reference("m2-fp8")[0][None, :20]
    model = add_lora(base, 3, KEY)
    np.testing.assert_allclose(model(tokens), base(tokens), atol=1e-5)
    assert {path[-1] for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))} == {"lora_a", "lora_b"}
    assert model.embed_tokens.weight.get_value() is base.embed_tokens.weight.get_value()
    assert isinstance(base.norm.weight, nnx.Param)

    factors = {name: each for name, each in values(trained(model)).items() if "lora_" in name}
    expected = token_losses(merged(checkpoint("m2-fp8"), factors), tokens[0])
    np.testing.assert_allclose(-minimax_jax.token_logprobs(model, tokens)[0], expected, atol=1e-4)
    again = load(save(load(save(model, tmp_path / "first"), **QUICK), tmp_path / "second"), **QUICK)
    assert_same_bits(values(again), values(model))
    assert json.loads((tmp_path / "second" / "minimax-jax.json").read_text())["state"].keys() == factors.keys()
    with pytest.raises(InputError, match="has an adapter already"):
        add_lora(again, 3, KEY)


def test_an_adapter_whose_base_has_changed_is_saved_merged_so_that_nothing_is_lost(checkpoint, tmp_path, caplog):
    model, tokens = trained(add_lora(load(checkpoint("m2"), **QUICK), 2, KEY)), np.arange(20)[None]
    model.norm.weight[...] += 1e-3
    again = load(save(model, tmp_path / "saved"), **QUICK)
    assert "No checkpoint has norm.weight as it is now" in caplog.text
    np.testing.assert_allclose(again(tokens), model(tokens), atol=2e-5)


def test_what_cannot_be_saved_is_refused(checkpoint, tmp_path):
    model = load(checkpoint("m2-fp8"), **QUICK)
    model.layers[0].self_attn.q_proj.weight_scale_inv[...] *= 2
    with pytest.raises(InputError, match=r"q_proj\.weight_scale_inv has changed"):
        save(model, tmp_path / "saved")
    model.layers.pop()
    with pytest.raises(InputError, match=r"lacks layers\.1\..*unlike its config"):
        save(model, tmp_path / "saved")
    model.norm.weight = nnx.Param(np.ones(256))
    for use in (lambda: save(model, tmp_path / "saved"), lambda: model([[1]])):
        with pytest.raises(InputError, match=r"norm\.weight was replaced"):
            use()
    assert not list(tmp_path.iterdir())


def test_fresh_weights_follow_the_key_and_not_the_mesh(tmp_path):
    config = tiny.make_config("m3-mxfp8", num_hidden_layers=2)
    model, wider = (minimax_jax.init(config, KEY, dtype="float32", tensor_parallel_size=size) for size in (1, 2))
    assert_same_bits(found := values(model), values(wider))
    assert found["lm_head.weight"].std() == pytest.approx(0.02, rel=0.05)
    assert not found["norm.weight"].any()  # M3's norms scale by one more than this.
    other = values(minimax_jax.init(config, jax.random.key(1), **QUICK))
    assert abs(np.corrcoef(other["lm_head.weight"].ravel(), found["lm_head.weight"].ravel())[0, 1]) < 0.05
    assert float(minimax_jax.loss(model, np.arange(20)[None])) == pytest.approx(np.log(288), rel=0.05)

    again = load(folder := save(model, tmp_path / "saved"), **QUICK)
    assert again.vision is not None
    assert_same_bits(values(again), found)
    assert not any(name.startswith("vision") for name in read_all(open_checkpoint(folder)))
