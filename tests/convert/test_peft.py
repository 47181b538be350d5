"""peft's adapters, in and out."""

import json

import numpy as np
import pytest
import safetensors.numpy

import minimax_jax
from convert import CheckpointError, export_checkpoint, open_checkpoint
from tests.convert.helpers import read_all
from tests.training.helpers import QUICK, write_adapter

TOKENS = np.random.RandomState(0).randint(0, 256, (1, 48))
PREFIX = "base_model.model.model.layers.0."


def changes(folder):
    """What an adapter adds to each matrix."""
    arrays = read_all(open_checkpoint(folder))
    return {name[:-7]: arrays[name[:-1] + "b"] @ arrays[name] for name in arrays if name.endswith("lora_a")}


@pytest.fixture
def write(checkpoint, tmp_path):
    def run(tensors, **settings):
        settings = {"peft_type": "LORA", "lora_alpha": 6, "base_model_name_or_path": str(checkpoint("m2"))} | settings
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
        safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
        return tmp_path

    return run


def pair(module, outputs, inputs, rank=2):
    random = np.random.RandomState(outputs)
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    return {f"{PREFIX}{module}.lora_{key}.weight": np.float32(random.randn(*shape)) for key, shape in shapes.items()}


@pytest.mark.live
@pytest.mark.parametrize("name", ["hybrid", "m2", "m3"])
def test_peft_agrees_about_ours_and_we_about_its(checkpoint, tmp_path, name, record_property):
    import peft
    import torch

    from minimax_jax.verify.transformers_model import load_model

    def gap(theirs, folder):
        with torch.no_grad():
            expected = theirs.eval()(torch.tensor(TOKENS), use_cache=False).logits.numpy()
            with theirs.disable_adapter():
                assert np.abs(theirs(torch.tensor(TOKENS), use_cache=False).logits.numpy() - expected).max() > 0.1
        return float(np.abs(minimax_jax.load(folder, **QUICK)(TOKENS) - expected).max())

    ours, _ = write_adapter(checkpoint(name), tmp_path / "ours", rank=2)
    exported = export_checkpoint(ours, tmp_path / "exported", peft=True)
    gaps = [gap(peft.PeftModel.from_pretrained(load_model(checkpoint(name)), exported), ours)]

    settings = peft.LoraConfig(
        r=3,
        lora_alpha=2,
        use_rslora=name == "m2",
        rank_pattern={"o_proj": 4},
        alpha_pattern={"q_proj": 1, "experts.down_proj": 5},
        target_modules=r"(?!.*vision).*\.(q_proj|o_proj|qkv_proj|gate_up_proj|shared_experts.down_proj)",
        target_parameters=["experts.down_proj", "experts.gate_up_proj"][: 1 if name == "hybrid" else 2],
        init_lora_weights=False,
    )
    torch.manual_seed(0)
    theirs = peft.get_peft_model(load_model(checkpoint(name)), settings)
    for each, weight in theirs.named_parameters():
        if "indexer" in each and "lora_B" in each:
            weight.data.zero_()  # As training leaves it.
    theirs.peft_config["default"].base_model_name_or_path = str(checkpoint(name))
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    record_property("gaps", gaps := [*gaps, gap(theirs, tmp_path / "theirs")])
    assert max(gaps) < 1e-4


def test_an_adapter_goes_out_and_comes_back(checkpoint, tmp_path, command):
    ours, _ = write_adapter(checkpoint("m3"), tmp_path / "ours")
    assert command("export", ours, tmp_path / "peft", "--peft")[0] == 0
    found, expected = changes(tmp_path / "peft"), changes(ours)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-7)
    assert json.loads(command("plan", tmp_path / "peft", "--json")[1])["fits"]
    assert "has no adapter" in command("export", checkpoint("m3"), tmp_path / "none", "--peft")[0]


def test_older_spellings_of_the_experts(write):
    (a, b), experts = (single := pair("block_sparse_moe.experts.5.w3", 48, 64)).values(), "layers.0.block_sparse_moe"
    found = changes(write(single))
    np.testing.assert_allclose(found[f"{experts}.experts.w3"][5], 3 * b @ a, rtol=1e-5, atol=1e-6)
    assert sum(np.count_nonzero(each) for each in found.values()) == 48 * 64

    a, b = (swapped := pair("mlp.experts", 48, 64, rank=16)).values()
    found = changes(write(swapped, target_parameters=["mlp.experts.down_proj"], peft_version="0.18.1"))
    expected = 3 * np.einsum("ore,eri->eio", b.reshape(48, 2, 8), a.reshape(8, 2, 64))
    np.testing.assert_allclose(found[f"{experts}.experts.w2"], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (pair("self_attn.q_proj", 128, 64), {"use_dora": True}, "use_dora"),
        (pair("self_attn.q_proj", 128, 64), {"init_lora_weights": "pissa"}, "pissa"),
        (pair("self_attn.q_proj", 128, 64), {"base_model_name_or_path": "/gone"}, "no folder /gone.*base_model_name"),
        (pair("self_attn.q_proj", 128, 64), {"alpha_pattern": {"(": 1}}, "regular expressions"),
        (pair("self_attn.q_proj", 128, 32), {}, "has .*q_proj.lora_A.weight"),
        (pair("self_attn.q_proj", 128, 64) | pair("mlp.gate", 8, 64), {}, "has .*mlp.gate.lora_A.weight"),
    ],
)
def test_what_we_would_compute_otherwise_is_refused(write, tensors, settings, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(write(tensors, **settings))
