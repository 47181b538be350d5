"""The converted format: old checkpoints still open, and spoiled ones never do."""

import json
import shutil

import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest

from convert import CheckpointError, check_checkpoint, export_checkpoint, open_checkpoint
from convert.metadata import open_metadata
from tests import numpy_model, tiny
from tests.convert.helpers import assert_same_bits, edit_json, flip_bit, read_all, stored_tensors
from tests.support import small_llm
from tests.training.helpers import merged, write_adapter

ARRAY = "state/layers.1.block_sparse_moe.experts.w2.weight"
PIECE = f"{ARRAY}/c.0.0.0"


def release(folder, name):
    """What a user does to keep an edit."""
    manifest = json.loads((folder / "minimax-jax.json").read_text())
    del manifest["checksums"][name]
    edit_json(folder / "minimax-jax.json", checksums=manifest["checksums"])


def test_a_checkpoint_stored_in_format_1_opens_whole():
    checkpoint = open_checkpoint(tiny.DATA / "format-1")
    assert_same_bits(read_all(checkpoint), stored_tensors("hybrid", **tiny.FORMAT_1))
    assert checkpoint.config.mixers == ("lightning", "softmax")
    assert checkpoint.generation.stop_token_ids == (tiny.STOP_TOKEN,)
    assert (checkpoint.folder / "tokenizer.json").exists()
    check_checkpoint(checkpoint.folder)


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_adapter_opens_whole_and_means_what_it_did(tmp_path, version):
    folder, tokens = tiny.DATA / f"format-{version}", list(b"Once upon a time")
    factors = ocp.load(folder)
    assert_same_bits(read_all(open_checkpoint(folder)), stored_tensors("hybrid", **tiny.FORMAT_1) | factors)
    check_checkpoint(folder)
    base = tiny.write_checkpoint(tmp_path, "hybrid", **tiny.FORMAT_1)
    expected = numpy_model.logits(*merged(base, factors), tokens)
    assert np.abs(expected - numpy_model.logits(*numpy_model.read(base), tokens)).max() > 0.1
    np.testing.assert_allclose(small_llm(folder).logits(tokens), expected, atol=1e-4)


def test_a_checkpoint_records_no_path_and_no_device(fp8_folders):
    folder = fp8_folders["orbax"]
    for path in folder.rglob("*"):
        if path.is_dir():
            assert any(path.iterdir()), f"git would drop {path}"
        else:
            assert str(folder.parent).encode() not in path.read_bytes(), path
            assert "sharding" not in path.name


def test_a_newer_format_asks_for_an_upgrade_whatever_else_it_holds(converted):
    edit_json(converted / "minimax-jax.json", format_version=4)
    edit_json(converted / "config.json", architectures=["MiniMaxM9ForCausalLM"])
    with pytest.raises(CheckpointError, match=r"format version 4.*Upgrade"):
        open_checkpoint(converted)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("minimax-jax.json", "unfinished"),
        ("config.json", "config.json has gone"),
        ("generation_config.json", "generation_config.json has gone"),
        (PIECE, "w2.weight is damaged: its file c.0.0.0 is missing"),
        (f"{ARRAY}/zarr.json", "w2.weight is damaged: its zarr.json"),
        (ARRAY, "w2.weight is damaged"),
        ("state", "is damaged"),
    ],
)
def test_a_missing_part_is_found_on_opening(converted, path, message):
    shutil.move(converted / path, converted.parent / "removed")
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(converted)


@pytest.mark.parametrize(
    ("path", "message"),
    [(PIECE, "w2.weight is damaged.*were written"), (f"{ARRAY}/zarr.json", "zarr.json"), ("minimax-jax.json", "JSON")],
)
def test_a_truncated_file_is_found_on_opening(converted, path, message):
    (converted / path).write_bytes((converted / path).read_bytes()[:-5])
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(converted)


@pytest.mark.parametrize("fault", ["flipped bit", "deleted"])
def test_damage_that_opening_cannot_see_is_found_on_reading(converted, fault):
    checkpoint = open_checkpoint(converted)
    data = bytearray((converted / PIECE).read_bytes())
    (converted / PIECE).unlink()
    if fault == "flipped bit":
        data[1000] ^= 1
        (converted / PIECE).write_bytes(data)
    with pytest.raises(CheckpointError, match=r"w2\.weight is damaged"):
        read_all(checkpoint)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"intermediate_size": 256}, "has shape"),
        ("config.json", {"num_local_experts": 2}, "unexpected"),
        ("config.json", {"num_hidden_layers": 3, "attn_type_list": None}, "lacks"),
        ("minimax-jax.json", {"set_aside": {f"../{ARRAY}": 1}}, "not a tensor's name"),
    ],
)
def test_edited_settings_are_checked_against_the_arrays(converted, file, changes, message):
    edit_json(converted / file, **changes)
    release(converted, "config.json")
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(converted)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_changed_small_file_is_refused_by_all_that_read_it_until_the_change_is_owned(converted, tmp_path, name):
    (converted / name).write_bytes((converted / name).read_bytes() + b" ")
    for use in (open_checkpoint, open_metadata, lambda folder: export_checkpoint(folder, tmp_path / "hf")):
        with pytest.raises(CheckpointError, match=f"{name} has changed"):
            use(converted)
    release(converted, name)
    check_checkpoint(converted)


def test_sound_files_in_each_others_places_are_found_on_reading(converted, tmp_path):
    first, second = (converted / PIECE.replace("w2", matrix) for matrix in ("w1", "w3"))
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes()), second.write_bytes(contents)
    for use in (lambda: read_all(open_checkpoint(converted)), lambda: export_checkpoint(converted, tmp_path / "hf")):
        with pytest.raises(CheckpointError, match=r"w[13]\.weight is damaged"):
            use()


def test_an_adapter_notices_one_changed_value_in_any_tensor_of_its_base(source, tmp_path):
    adapter, _ = write_adapter(source, tmp_path / "adapter")
    for shard in source.glob("*.safetensors"):
        contents = shard.read_bytes()
        size = int.from_bytes(contents[:8], "little")
        for name, tensor in json.loads(contents[8 : 8 + size]).items():
            if name != "__metadata__":
                flip_bit(shard, 8 + size + tensor["data_offsets"][1] - 2)
                with pytest.raises(CheckpointError, match=f"other weights.*{name.split('.')[-2]}"):
                    open_checkpoint(adapter)
                shard.write_bytes(contents)
    open_checkpoint(adapter)
