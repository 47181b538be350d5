"""The loss and its gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

import minimax_jax
from convert import open_checkpoint
from convert.orbax.writing import save_checkpoint
from convert.tensors.weights import Overlay
from convert.tuning import small_files
from minimax_jax.model.batch import Batch
from minimax_jax.training.objective import losses
from tests import numpy_model, tiny
from tests.training.helpers import QUICK, merged, token_losses, write_adapter

# Over a chunk of the loss, and past the tiny M3's budget.
TOKENS = np.random.RandomState(0).randint(0, 256, (2, 150))
MASK = np.random.RandomState(1).rand(2, 150) < 0.7


@nnx.jit
def loss_and_gradients(model, tokens, mask):
    loss, gradients = nnx.value_and_grad(minimax_jax.loss)(model, tokens, mask)
    return loss, {".".join(map(str, path)): value[...] for path, value in nnx.to_flat_state(gradients)}


def error(actual, expected):
    return float(np.linalg.norm(np.subtract(actual, expected)) / max(np.linalg.norm(expected), 1e-30))


@pytest.mark.live
@pytest.mark.parametrize("name", ["hybrid", "m2", "m3"])
def test_they_match_pytorch_on_one_device_and_on_four(checkpoint, tmp_path, name, record_property):
    """Our gradients are saved as a model, so that transformers' own loader pairs them with its parameters."""
    import torch

    from minimax_jax.verify.transformers_model import load_model

    theirs, source, ids = load_model(checkpoint(name)), open_checkpoint(checkpoint(name)), torch.tensor(TOKENS)
    logits = theirs(ids, use_cache=False).logits[:, :-1]
    expected = torch.nn.functional.cross_entropy(logits[MASK[:, 1:]], ids[:, 1:][MASK[:, 1:]])
    expected.backward()

    found, errors = [], []
    for devices in (1, 4):
        model = minimax_jax.load(checkpoint(name), dtype="float32", tensor_parallel_size=devices)
        loss, gradients = loss_and_gradients(model, TOKENS, MASK)
        assert not [each for each in gradients if "bias" in each]
        zeros = {each: np.zeros(spec.shape, np.float32) for each, spec in source.tensors.items()}
        save_checkpoint(folder := tmp_path / str(devices), Overlay(zeros | gradients), small_files(source))
        ours = dict(load_model(folder).named_parameters())
        errors.append(error(loss, expected.item()))
        for each, weight in theirs.get_decoder().named_parameters(prefix=decoder_name(theirs)):
            wanted = torch.zeros_like(weight) if weight.grad is None else weight.grad
            assert bool(wanted.any()) == ("index" not in each), each
            errors.append(error(ours[each].detach().numpy(), wanted.numpy()))
        errors.append(error(ours["lm_head.weight"].detach().numpy(), theirs.lm_head.weight.grad.numpy()))
        found.append(gradients)
    between = max(error(np.asarray(found[1][each]), np.asarray(found[0][each])) for each in found[0])
    record_property("largest error, and between meshes", (max(errors), between))
    assert max(errors) < 1e-4
    assert between < 1e-5


def decoder_name(model):
    return next(name for name, module in model.named_modules() if module is model.get_decoder())


@pytest.mark.parametrize(("name", "devices"), [("m2-fp8", 2), ("m3", 1)])
def test_an_adapters_gradients_match_finite_differences(checkpoint, tmp_path, name, devices):
    folder, factors = write_adapter(checkpoint(name), tmp_path / "adapter")
    model, tokens = minimax_jax.load(folder, dtype="float32", tensor_parallel_size=devices), TOKENS[:1, :44]
    loss, gradients = loss_and_gradients(model, tokens, None)

    def exact(change):
        return token_losses(merged(checkpoint(name), factors | change), tokens[0]).mean()

    assert loss == pytest.approx(exact({}), rel=1e-5)
    random = np.random.RandomState(2)
    for kind in ("self_attn", "experts.w1", "experts.w2", "experts.w3"):
        for factor in ("lora_a", "lora_b"):
            chosen = {each: random.randn(*factors[each].shape) for each in factors if kind in each and factor in each}
            ends = [exact({each: factors[each] + step * chosen[each] for each in chosen}) for step in (1e-7, -1e-7)]
            ours = [np.asarray(gradients[each]) * chosen[each] for each in chosen]
            size = np.linalg.norm([np.linalg.norm(part) for part in ours])
            assert abs(sum(map(np.sum, ours)) - (ends[0] - ends[1]) / 2e-7) < 2e-4 * size, (kind, factor)


@pytest.mark.parametrize("name", ["hybrid", "m3"])
def test_packed_examples_do_not_see_each_other(checkpoint, name):
    lengths, reference = np.array([3, 141, 70, 0], np.int32), numpy_model.read(checkpoint(name))
    tokens, learned = jnp.asarray(TOKENS.ravel()[:256]), MASK.ravel()[:256] | (np.arange(256) == 144)
    found = losses(minimax_jax.load(checkpoint(name), **QUICK), Batch.packed(tokens, jnp.asarray(lengths)), learned)
    parts = zip(*(np.split(np.asarray(x), np.cumsum(lengths))[:3] for x in (tokens, learned)), strict=True)
    expected = np.concatenate([token_losses(reference, part)[counted[1:]] for part, counted in parts])
    assert (found.total, found.tokens) == (pytest.approx(expected.sum(), rel=1e-5), len(expected))


def test_the_load_balancing_loss_is_switch_transformers(checkpoint):
    moe = minimax_jax.load(checkpoint("hybrid"), **QUICK).layers[0].block_sparse_moe
    h = np.random.RandomState(0).randn(40, 64).astype(np.float32) + 0.5
    scores = softmax(h[:30] @ np.asarray(moe.gate.weight[...]).T, axis=-1)
    load = np.bincount(np.argsort(scores)[:, -2:].ravel(), minlength=4) / 60
    assert moe.imbalance(h, np.arange(40) < 30) == pytest.approx(4 * load @ scores.mean(0), rel=1e-5)


@pytest.mark.parametrize("name", ["hybrid", "m3"])
def test_memory_is_linear_in_length_and_holds_no_full_logits(tmp_path, name, record_property):
    vocabulary = 2**15
    config = tiny.write_checkpoint(tmp_path, name, vocab_size=vocabulary)
    model = minimax_jax.load(config, **QUICK)

    def temporaries(length):
        lowered = jax.jit(jax.grad(minimax_jax.loss)).lower(model, jax.ShapeDtypeStruct((1, length), jnp.int32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    short, long = temporaries(4096), temporaries(32768)
    record_property("bytes", (short, long))
    assert long < 8.1 * short
    assert long < 32768 * vocabulary * 4 / 4


def test_bad_arguments_are_refused_or_spoil_the_result(checkpoint):
    model = minimax_jax.load(checkpoint("m2"), **QUICK)
    with pytest.raises(minimax_jax.InputError, match=r"mask must be bool\[2, 150\]"):
        minimax_jax.loss(model, TOKENS, MASK[:1])
    with pytest.raises(minimax_jax.InputError, match="out of range"):
        minimax_jax.loss(model, [[1, 288]])
    assert np.isnan(jax.jit(minimax_jax.loss)(model, jnp.array([[1, 288]])))
