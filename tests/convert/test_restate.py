import json

import numpy as np
import pytest
import safetensors.numpy

from convert import CheckpointError, open_checkpoint
from convert.restate import restate_llama
from tests import tiny
from tests.convert.helpers import edit_json, read_all

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500,
    "tie_word_embeddings": True,
}


def write_llama(folder):
    one_expert = LLAMA | {"head_dim": 8, "attn_type_list": [1, 1], "num_local_experts": 1}
    tensors = {}
    for name, values in tiny.make_tensors(one_expert).items():
        for ours, theirs in {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.items():
            name = name.replace(f"block_sparse_moe.experts.0.{ours}", f"mlp.{theirs}")
        if "block_sparse_moe" not in name:
            tensors[name] = values
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    tiny.write_tokenizer(folder)
    return folder


@pytest.fixture
def llama(tmp_path):
    return write_llama(tmp_path / "llama")


def mlp(x, gate, up, down):
    gate, up, down = (np.asarray(matrix, np.float64) for matrix in (gate, up, down))
    return down @ (gate @ x / (1 + np.exp(-gate @ x)) * (up @ x))


def test_the_settings_and_the_tokenizer_are_llamas(llama, tmp_path):
    checkpoint = open_checkpoint(restate_llama(llama, tmp_path / "out"))
    config = checkpoint.config
    assert (config.head_dim, config.rotary_dim, config.rope_theta, config.norm_eps) == (8, 8, 500, 1e-5)
    assert (config.qk_norm, config.tied_embeddings, config.num_experts, config.experts_per_token) == (
        "none",
        True,
        3,
        2,
    )
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (checkpoint.folder / name).read_bytes() == (llama / name).read_bytes()


def test_every_expert_is_the_mlp_in_an_order_of_its_own(llama, tmp_path):
    original = safetensors.numpy.load_file(llama / "model.safetensors")
    tensors = read_all(open_checkpoint(restate_llama(llama, tmp_path / "out")))
    x = np.random.RandomState(0).randn(64, 100)
    for layer in range(2):
        moe = f"layers.{layer}.block_sparse_moe"
        expected = mlp(
            x, *(original[f"model.layers.{layer}.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        )
        w1, w3, w2 = (np.asarray(tensors[f"{moe}.experts.{name}.weight"]) for name in ("w1", "w3", "w2"))
        for expert in range(3):
            np.testing.assert_allclose(mlp(x, w1[expert], w3[expert], w2[expert]), expected, atol=1e-12)
            assert not np.allclose(mlp(x, w1[expert], w3[expert], w2[expert - 1]), expected, atol=0.1)
        assert set(np.argmin(np.asarray(tensors[f"{moe}.gate.weight"]) @ x, axis=0)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Qwen2ForCausalLM"]}, "Qwen2ForCausalLM"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "llama3"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"intermediate_size": 40}, "has shape"),
        ({"num_hidden_layers": 3}, "lacks"),
    ],
)
def test_what_cannot_be_restated_is_refused(llama, tmp_path, changes, message):
    edit_json(llama / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        restate_llama(llama, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [llama]


def test_an_existing_destination_is_refused(llama):
    with pytest.raises(CheckpointError, match="already exists"):
        restate_llama(llama, llama)


@pytest.mark.live
def test_transformers_gives_both_the_same_logits(llama, tmp_path):
    torch = pytest.importorskip("torch")
    import transformers

    from minimax_jax.verify import transformers_model

    tokens = np.arange(0, 280, 7)
    with torch.no_grad():
        original = transformers.LlamaForCausalLM.from_pretrained(llama, dtype=torch.float32)
        expected = original(torch.tensor(tokens)[None]).logits[0].numpy()
    restated = transformers_model.logits(restate_llama(llama, tmp_path / "out"), tokens)
    np.testing.assert_allclose(restated, expected, atol=1e-4)


@pytest.mark.hub
def test_the_demo_model(tmp_path):
    checkpoint = open_checkpoint(restate_llama(DEMO_MODEL, tmp_path / "out"))
    assert (checkpoint.config.num_layers, checkpoint.config.rope_theta) == (30, 100000)
    assert checkpoint.generation.stop_token_ids == (2,)
    assert "chat_template" in json.loads((checkpoint.folder / "tokenizer_config.json").read_text())
