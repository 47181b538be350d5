"""The converted format: old checkpoints still open, and spoiled ones never do."""

import shutil

import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest

from convert import CheckpointError, check_checkpoint, open_checkpoint
from tests import numpy_model, tiny
from tests.convert.helpers import assert_same_bits, edit_json, read_all, stored_tensors
from tests.support import small_llm
from tests.training.helpers import merged

ARRAY = "state/layers.1.block_sparse_moe.experts.w2.weight"
PIECE = f"{ARRAY}/c.0.0.0"


def test_a_checkpoint_stored_in_format_1_opens_whole():
    checkpoint = open_checkpoint(tiny.DATA / "format-1")
    assert_same_bits(read_all(checkpoint), stored_tensors("hybrid", **tiny.FORMAT_1))
    assert checkpoint.config.mixers == ("lightning", "softmax")
    assert checkpoint.generation.stop_token_ids == (tiny.STOP_TOKEN,)
    assert (checkpoint.folder / "tokenizer.json").exists()
    check_checkpoint(checkpoint.folder)


def test_an_adapter_stored_in_format_2_opens_whole_and_means_what_it_did(tmp_path):
    folder, tokens = tiny.DATA / "format-2", list(b"Once upon a time")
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
    edit_json(converted / "minimax-jax.json", format_version=3)
    edit_json(converted / "config.json", architectures=["MiniMaxM9ForCausalLM"])
    with pytest.raises(CheckpointError, match=r"format version 3.*Upgrade"):
        open_checkpoint(converted)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("minimax-jax.json", "unfinished"),
        ("config.json", "no config.json"),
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
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(converted)
