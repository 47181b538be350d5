import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import tensorstore

from convert import CheckpointError, check_checkpoint, convert_checkpoint
from convert.orbax.layout import Layout
from convert.tensors.specs import TensorSpec
from tests import tiny
from tests.convert.helpers import edit_json, flip_bit

W1, W3 = (f"state/layers.1.block_sparse_moe.experts.{matrix}.weight" for matrix in ("w1", "w3"))
PIECE = f"{W1}/c.0.0.0"


def damage_found(folder) -> str:
    with pytest.raises(CheckpointError, match="is damaged") as caught:
        check_checkpoint(folder)
    return str(caught.value)


@pytest.mark.parametrize(
    ("shape", "tile", "piece", "dtype"),
    [
        ((), (), (), np.float32),
        ((10,), (4,), (8,), np.float16),
        ((7, 10), (2, 3), (6, 6), ml_dtypes.bfloat16),
        ((5, 7, 8), (1, 4, 4), (2, 8, 8), ml_dtypes.float8_e4m3fn),
        ((3, 2, 5, 4), (1, 1, 3, 4), (2, 2, 3, 4), np.uint8),
    ],
)
def test_pieces_are_byte_for_byte_what_tensorstore_writes(tmp_path, shape, tile, piece, dtype):
    values = np.asarray(np.random.RandomState(0).uniform(1, 99, shape)).astype(dtype)
    layout = Layout(TensorSpec(shape, values.dtype), tile, piece)
    (tmp_path / "zarr.json").write_bytes(layout.metadata())
    tensorstore.open({"driver": "zarr3", "kvstore": tmp_path.as_uri()}).result().write(values).result()
    ours = {one.file: one.encode(values[(*one.index, ...)])[0].tobytes() for one in layout.pieces()}
    assert ours == {path.name: path.read_bytes() for path in tmp_path.glob("c*")}


def test_every_byte_of_a_piece_is_checked():
    (piece,) = Layout(TensorSpec((3, 5), np.dtype(np.uint8)), (2, 2), (6, 6)).pieces()
    contents, crcs = piece.encode(np.arange(15, dtype=np.uint8).reshape(3, 5))
    assert piece.verify(contents) == crcs
    for flip in np.eye(contents.size, dtype=np.uint8):
        assert piece.verify(contents ^ flip) is None


def test_a_sound_checkpoint_passes_and_reports_progress(fp8_folders):
    calls = []
    check_checkpoint(fp8_folders["orbax"], progress=lambda *call: calls.append(call))
    size = sum(values.nbytes for values in tiny.make_tensors(tiny.MODELS["m2-fp8"]).values())
    assert (calls[0], calls[-1]) == ((0, size), (size, size))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: flip_bit(folder / PIECE, 70_000), "its file c.0.0.0 fails its checksum"),
        (lambda folder: (folder / PIECE).write_bytes(b""), "its file c.0.0.0 fails its checksum"),
        (lambda folder: (folder / PIECE).unlink(), "its file c.0.0.0 is missing"),
        (lambda folder: shutil.rmtree(folder / W1), "its zarr.json is missing or unreadable"),
        (lambda folder: shutil.copy(folder / W3 / "c.0.0.0", folder / PIECE), "it is not what was written"),
        (lambda folder: edit_json(folder / W1 / "zarr.json", data_type="uint8"), "it is not what was written"),
    ],
)
def test_the_damaged_tensor_is_named_and_no_other(converted, spoil, cause):
    spoil(converted)
    assert f"is damaged: {W1} ({cause}). " in damage_found(converted)


def test_all_damage_is_reported_at_once(tmp_path):
    folder = convert_checkpoint(tiny.write_checkpoint(tmp_path / "source", "m3", num_hidden_layers=1), tmp_path / "out")
    vision = next(folder.glob("set_aside/vision_tower*"))
    for path in (next(vision.glob("c*")), folder / "state/norm.weight/c.0", folder / "tokenizer.json"):
        flip_bit(path, 3)
    (folder / "state/_METADATA").unlink()
    message = damage_found(folder)
    for name in (vision.name, "state/norm.weight", "tokenizer.json", "state/_METADATA"):
        assert f"{name} (" in message


@pytest.mark.parametrize("change", ["lost checksum", "outside path", "wrong size"])
def test_a_spoiled_manifest_does_not_pass(converted, change):
    manifest = json.loads((converted / "minimax-jax.json").read_text())
    if change == "lost checksum":
        del manifest["checksums"][W1]
    elif change == "outside path":
        manifest["checksums"]["../converted/config.json"] = manifest["checksums"]["config.json"]
    else:
        manifest["state"]["norm.weight"] += 1
    edit_json(converted / "minimax-jax.json", **manifest)
    assert ("norm.weight" if change == "wrong size" else "minimax-jax.json") in damage_found(converted)


def test_only_a_converted_folder_can_be_checked(source):
    for folder, message in [(source, "not a converted checkpoint"), (source / "absent", "no folder")]:
        with pytest.raises(CheckpointError, match=message):
            check_checkpoint(folder)
