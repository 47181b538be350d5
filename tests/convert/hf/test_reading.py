import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from convert import CheckpointError, open_checkpoint
from convert.config.generation import GenerationConfig
from convert.hf.weights import HuggingFaceWeights
from convert.orbax.reading import OrbaxWeights
from convert.tensors.table import expected_tensors
from tests import tiny
from tests.convert.helpers import INDEX, SHARD, assert_same_bits, edit_json, read_all, run_python, stored_tensors
from tests.shared import shared

W2 = "layers.1.block_sparse_moe.experts.w2.weight"


@pytest.mark.parametrize("name", tiny.MODELS)
def test_tensors_are_read_bit_for_bit(name, tmp_path):
    checkpoint = open_checkpoint(tiny.write_checkpoint(tmp_path, name))
    assert_same_bits(read_all(checkpoint), stored_tensors(name))
    assert checkpoint.tensors == expected_tensors(checkpoint.config)


@pytest.mark.parametrize("name", ["m1", "text01-hf", "m2-fp8", "m3", "m3-mxfp8", "m3.1-nvfp4", "m3-mxfp8-head128"])
def test_the_table_describes_the_released_layouts(name):
    checkpoint = open_checkpoint(shared(f"samples/{name}"))
    assert checkpoint.tensors == expected_tensors(checkpoint.config)


@pytest.mark.parametrize(("layout", "reader"), [("hf", HuggingFaceWeights), ("orbax", OrbaxWeights)])
@pytest.mark.parametrize("spec", [P("a", "b"), P("a", None, "b"), P(None, None, ("a", "b")), P(None, "a"), P()])
def test_each_slice_is_read_alone_and_once(fp8_folders, layout, reader, spec, monkeypatch):
    shapes, read = [], reader.read

    def spy(self, name, index):
        shapes.append((values := read(self, name, index)).shape)
        return values

    monkeypatch.setattr(reader, "read", spy)
    sharding = NamedSharding(Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b")), spec)
    arrays = open_checkpoint(fp8_folders[layout]).read({W2: sharding})

    expected = stored_tensors("m2-fp8")[W2]
    assert_same_bits(arrays, {W2: expected})
    assert arrays[W2].sharding == sharding
    assert set(shapes) == {sharding.shard_shape(expected.shape)}
    assert sum(np.prod(shape) for shape in shapes) == expected.size


def test_arrays_outlive_changes_to_their_files(source):
    arrays = read_all(open_checkpoint(source))
    for shard in source.glob("*.safetensors"):
        with shard.open("r+b") as file:
            file.write(bytes(shard.stat().st_size))
    assert_same_bits(arrays, stored_tensors("m2", num_hidden_layers=1, attn_type_list=[1]))


def test_a_shard_cut_short_after_opening_is_an_error(source):
    checkpoint = open_checkpoint(source)
    (source / SHARD).write_bytes((source / SHARD).read_bytes()[:-10])
    with pytest.raises(CheckpointError, match="cut short"):
        read_all(checkpoint)


def test_one_file_with_no_index_and_no_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.MODELS["m2"]))
    safetensors.numpy.save_file(tiny.make_tensors(tiny.MODELS["m2"]), tmp_path / "model.safetensors")
    checkpoint = open_checkpoint(str(tmp_path))
    assert_same_bits(read_all(checkpoint), stored_tensors("m2"))
    assert checkpoint.generation == GenerationConfig()


def test_only_the_weight_map_is_followed(source, caplog):
    (source / "stray.safetensors").write_text("not a shard")
    tensors = safetensors.numpy.load_file(source / SHARD) | {"draft.weight": np.zeros(2, np.float32)}
    (source / SHARD).write_bytes(safetensors.numpy.save(tensors))
    assert "draft.weight" not in open_checkpoint(source).tensors
    assert "draft.weight" in caplog.text


def test_shards_may_be_links_out_of_the_folder(source, tmp_path):
    (source / SHARD).symlink_to(shutil.move(source / SHARD, tmp_path / "blob"))
    assert_same_bits(read_all(open_checkpoint(source)), stored_tensors("m2", attn_type_list=[1]))


@pytest.mark.parametrize("has_head", [False, True])
def test_a_tied_model_has_a_head_only_if_the_files_do(tmp_path, has_head):
    edit_json(
        tiny.write_checkpoint(tmp_path, "m2", tie_word_embeddings=not has_head) / "config.json",
        tie_word_embeddings=True,
    )
    assert ("lm_head.weight" in open_checkpoint(tmp_path).tensors) == has_head


def test_dtypes_come_from_the_files_and_not_the_config(tmp_path):
    q = "layers.0.self_attn.q_proj.weight"

    def edit(tensors):
        del tensors[f"model.{q}_scale_inv"]
        tensors[f"model.{q}"] = tensors[f"model.{q}"].astype(np.float16)

    tensors = open_checkpoint(tiny.write_checkpoint(tmp_path, "m2-fp8", edit=edit)).tensors
    assert (tensors[q].dtype, tensors[W2].dtype) == (np.float16, ml_dtypes.float8_e4m3fn)
    assert f"{q}_scale_inv" not in tensors


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(source, encoding):
    before = open_checkpoint(source)
    for name in ("config.json", "generation_config.json", INDEX):
        (source / name).write_text((source / name).read_text(), encoding=encoding, newline="\r\n")
    after = open_checkpoint(source)
    assert (after.config, after.generation, after.tensors) == (before.config, before.generation, before.tensors)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"eos_token_id": None}, {}),
        (
            {"eos_token_id": [0, 256], "top_k": 40, "top_p": 0.95},
            {"stop_token_ids": (0, 256), "top_k": 40, "top_p": 0.95},
        ),
        ({"eos_token_id": 0, "do_sample": True, "temperature": 0.7}, {"stop_token_ids": (0,), "temperature": 0.7}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0.0}),
        ({"min_p": 0.1, "repetition_penalty": 1.1}, {"min_p": 0.1, "repetition_penalty": 1.1}),
    ],
)
def test_generation_settings(source, written, expected):
    edit_json(source / "config.json", eos_token_id=2)
    (source / "generation_config.json").write_text(json.dumps(written))
    assert open_checkpoint(source).generation == GenerationConfig(**expected)


def test_opening_a_folder_imports_nothing_slow(fp8_folders):
    code = "import sys, convert; [convert.open_checkpoint(folder) for folder in sys.argv[1:]]; print(*sys.modules)"
    modules = set(run_python(code, *fp8_folders.values()).stdout.split())
    assert "convert.orbax.reading" in modules
    assert not modules & {"orbax.checkpoint", "huggingface_hub", "transformers", "torch"}
