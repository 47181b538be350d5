"""Back to the Hugging Face layout."""

import json
import re
import signal

import numpy as np
import pytest
import safetensors

from convert import CheckpointError, convert_checkpoint, export, export_checkpoint
from convert.io.staging import remove_abandoned, staged
from minimax_jax import finetune
from tests import tiny
from tests.convert.helpers import INDEX, edit_json
from tests.shared import shared
from tests.support import relative_errors, run_python, small_llm
from tests.training.helpers import QUICK, write_adapter, write_lines

SAMPLES = ["m1", "text01-hf", "m2-fp8", "m3", "m3-mxfp8", "m3.1-nvfp4"]
SAMPLES += ["text01-head128", "m2-fp8-head128", "m3-mxfp8-head128", "m2-awq", "m2-modelopt", "m3-int4"]


def raw_tensors(folder):
    """The dtype, shape and bytes of each, from the shard that the index names."""
    index = json.loads((folder / INDEX).read_text())["weight_map"]
    shards = {shard: dict(safetensors.deserialize((folder / shard).read_bytes())) for shard in set(index.values())}
    assert sum(map(len, shards.values())) == len(index)
    return {name: shards[shard][name] for name, shard in index.items()}


def assert_round_trip(source, scratch):
    exported = export_checkpoint(convert_checkpoint(source, scratch / "orbax"), scratch / "exported")
    before, after = raw_tensors(source), raw_tensors(exported)
    assert after.keys() == before.keys()
    assert [name for name in before if after[name] != before[name]] == []
    config = json.loads((exported / "config.json").read_bytes())
    gained = config != (given := json.loads((source / "config.json").read_bytes()))
    if gained:
        del config["quantization_config"]["modules_to_not_convert"]
        assert config == given
    for file in {*source.glob("*.json"), *source.glob("*.jinja")} - {source / INDEX}:
        assert (exported / file.name).read_bytes() == file.read_bytes() or (gained and file.name == "config.json")
    return exported


@pytest.mark.parametrize("name", ["hybrid", "m2-fp8", "m3-mxfp8", "m3-nvfp4"])
def test_convert_then_export_is_bit_for_bit_over_several_shards(checkpoint, tmp_path, name, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    assert len(list(assert_round_trip(checkpoint(name), tmp_path).glob("*.safetensors"))) > 2


@pytest.mark.parametrize("name", SAMPLES)
def test_every_sample_comes_back_bit_for_bit(name, tmp_path):
    assert_round_trip(shared(f"samples/{name}"), tmp_path)


@pytest.mark.live
@pytest.mark.parametrize("name", ["hybrid", "m2-fp8", "m3-mxfp8", "m3-nvfp4"])
def test_a_merged_weight_is_rounded_once(checkpoint, tmp_path, name):
    """The reference dequantizes and merges by itself, in float32."""
    from minimax_jax.verify.transformers_model import load_model

    adapter, _ = write_adapter(checkpoint(name), tmp_path / "adapter")
    exported = export_checkpoint(adapter, tmp_path / "exported")
    found, expected = (load_model(folder).state_dict() for folder in (exported, adapter))
    for each in (each for each in expected if not re.search("vision|projector", each)):
        np.testing.assert_allclose(found[each], expected[each], rtol=2**-8, atol=1e-6, err_msg=each)
    assert "quantization_config" not in (exported / "config.json").read_text()
    before, after = raw_tensors(checkpoint(name)), raw_tensors(exported)
    assert {tensor["dtype"] for tensor in after.values()} <= {"BF16", "F32"}
    assert all(after[each] == before[each] for each in before if "vision" in each)


@pytest.mark.live
def test_a_tuned_fp8_sample_loads_in_transformers_as_it_is(tmp_path, record_property):
    import torch
    import transformers

    from minimax_jax.verify.transformers_model import load_model

    source, data = shared("samples/m2-fp8"), write_lines(tmp_path / "data.jsonl", [{"text": "Once upon a time."}])
    tuned = finetune(source, data, tmp_path / "tuned", steps=10, learning_rate=3e-3, **QUICK).path
    exported, tokens = export_checkpoint(tuned, tmp_path / "exported"), list(b"Once upon a time. " * 3)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        exported, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    theirs = model(torch.tensor([tokens])).logits[0].detach().numpy()
    same, rounding, tuning = (
        float(np.median(relative_errors(theirs, small_llm(folder).logits(tokens))))
        for folder in (exported, tuned, source)
    )
    record_property("from ours: exported, tuned, untuned", (same, rounding, tuning))
    assert same < 1e-5
    assert rounding < 0.01 < tuning / 10

    # Rounding is the whole of that difference: merged in float32, the weights give the adapter's own logits.
    exact = load_model(tuned)
    unrounded = exact(torch.tensor([tokens])).logits[0].detach().numpy()
    assert relative_errors(unrounded, small_llm(tuned).logits(tokens)).max() < 2e-5
    torch.testing.assert_close(model.state_dict(), exact.state_dict(), rtol=2**-8, atol=1e-6)


def test_an_existing_destination_is_left_alone(tmp_path):
    (tmp_path / "mine").write_text("precious")
    with pytest.raises(CheckpointError, match="already exists"):
        export_checkpoint(tiny.DATA / "format-1", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_the_code_that_auto_map_names_travels_and_what_is_missing_is_not_named(source, tmp_path, caplog):
    code = {"modeling_x.py": "from .configuration_x import X\nraise SystemExit", "configuration_x.py": "X = 1"}
    for name, text in (code | {"notes.py": "private"}).items():
        (source / name).write_text(text)
    kept = {"AutoModel": "modeling_x.Model", "AutoProcessor": "owner/other--processing.Processor"}
    edit_json(source / "config.json", auto_map=kept | {"AutoConfig": "absent.Config"})
    exported = export_checkpoint(convert_checkpoint(source, tmp_path / "orbax"), tmp_path / "hf")
    assert {path.name: path.read_text() for path in exported.glob("*.py")} == code
    assert json.loads((exported / "config.json").read_text())["auto_map"] == kept
    assert "lacks the code for AutoConfig" in caplog.text


def test_an_fp8_export_names_its_unquantized_matrices(source, tmp_path):
    exported = export_checkpoint(convert_checkpoint(source, tmp_path / "fp8", quantize="fp8"), tmp_path / "hf")
    plain = [name for name, each in raw_tensors(exported).items() if each["dtype"] != "F8_E4M3" and each["shape"][1:]]
    listed = json.loads((exported / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    assert set(listed) == {name.removesuffix(".weight") for name in plain if name.endswith(".weight")}


@pytest.mark.live
@pytest.mark.parametrize("name", ["m2-fp8-head128", "m3-mxfp8-head128"])
def test_an_fp8_export_loads_in_transformers_own_fp8_loader(tmp_path, name):
    import torch
    import transformers

    plain = export_checkpoint(write_adapter(shared(f"samples/{name}"), tmp_path / "adapter")[0], tmp_path / "plain")
    exported = export_checkpoint(convert_checkpoint(plain, tmp_path / "fp8", quantize="fp8"), tmp_path / "hf")
    kind = transformers.AutoModelForCausalLM if name.startswith("m2") else transformers.AutoModelForImageTextToText
    model, report = kind.from_pretrained(exported, dtype=torch.float32, output_loading_info=True)
    assert not [key for keys in report.values() for key in keys if not re.search("vision|projector|patch_merge", key)]
    tokens = list(b"Once upon a time. " * 3)
    theirs = model(torch.tensor([tokens])).logits[0].detach().numpy()
    assert np.median(relative_errors(theirs, small_llm(exported).logits(tokens))) < 0.01


KILLED = """
import os, signal, sys
from convert import export_checkpoint
export_checkpoint(*sys.argv[1:], progress=lambda done, total: done and os.kill(os.getpid(), signal.SIGKILL))
"""


def test_what_a_killed_export_leaves_is_removed_by_the_next_and_nothing_else_is(tmp_path):
    source, output = tiny.DATA / "format-1", tmp_path / "hf[1]"
    assert run_python("-c", KILLED, source, output).returncode == -signal.SIGKILL
    (abandoned,) = tmp_path.iterdir()
    (mine := tmp_path / "hf[1].partial-mine/checkpoint").mkdir(parents=True)
    with staged(output) as running:
        assert not abandoned.exists()
        running.mkdir()
        remove_abandoned(output)
    assert sorted(tmp_path.iterdir()) == [output, mine.parent]
