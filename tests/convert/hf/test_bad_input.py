"""Each fault in a source gets one message, from opening and from converting alike, and nothing is written."""

import shutil

import ml_dtypes
import numpy as np
import pytest

from convert import CheckpointError, convert_checkpoint, open_checkpoint, plan_conversion
from tests import tiny
from tests.convert.helpers import INDEX, SHARD, edit_json, rename_shard

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4919582720\n"
Q = "model.layers.0.self_attn.q_proj.weight"
W1 = "model.layers.0.block_sparse_moe.experts.2.w1.weight"
M3_Q = "language_model.model.layers.0.self_attn.q_proj.weight"
M3_W1 = "language_model.model.layers.0.block_sparse_moe.experts.2.w1"
ONE = np.ones(1, np.float32)


@pytest.fixture
def assert_refused(tmp_path):
    def check(source, message):
        before = set(tmp_path.iterdir())
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(source)
        with pytest.raises(CheckpointError, match=message):
            convert_checkpoint(source, tmp_path / "new" / "out", progress=lambda *_: pytest.fail("writing began"))
        with pytest.raises(CheckpointError, match=message):
            plan_conversion(source, tmp_path / "new" / "out")
        assert set(tmp_path.iterdir()) == before

    return check


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        (SHARD, lambda data: data[:-1], f"{SHARD} is truncated"),
        (SHARD, lambda data: data[:100], f"{SHARD} is truncated"),
        (SHARD, lambda data: b"", f"{SHARD} is truncated"),
        (SHARD, lambda data: b"<html>Sign in</html>", f"{SHARD} is truncated or damaged"),
        (SHARD, lambda data: POINTER, f"{SHARD} is a Git LFS pointer.*git lfs pull"),
        (INDEX, lambda data: POINTER, "Git LFS pointer"),
        (INDEX, lambda data: b"{}", "no weight_map"),
        ("config.json", lambda data: data[:-10], "config.json is not valid JSON.*line"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("config.json", lambda data: b'{"rotary_dim": 4,' + data[1:], "rotary_dim is given twice"),
        ("generation_config.json", lambda data: b'{"eos_token_id": "end"}', "eos_token_id"),
        ("generation_config.json", lambda data: b'{"top_p": 1.5}', "top_p.*at most 1"),
    ],
)
def test_spoiled_file(source, assert_refused, file, spoil, message):
    (source / file).write_bytes(spoil((source / file).read_bytes()))
    assert_refused(source, message)


@pytest.mark.parametrize(
    ("file", "message"),
    [(SHARD, f"missing {SHARD}"), (INDEX, f"shards but no {INDEX}"), ("config.json", "no config.json")],
)
def test_missing_file(source, assert_refused, file, message):
    (source / file).unlink()
    assert_refused(source, message)


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("m2", {W1: None}, f"lacks.*{W1}"),
        ("m2", {"lm_head.weight": None}, "lacks.*lm_head.weight"),
        ("m2", {"model.layers.0.self_attn.k_scale": np.ones((), np.float32)}, "unexpected.*k_scale"),
        ("m2", {W1.replace(".2.", ".8."): np.ones((48, 64), np.float32)}, r"unexpected.*experts\.8\.w1"),
        ("m2", {"model.layers.0.mlp.experts.gate_up_proj": np.ones(1, np.float32)}, "fused experts"),
        ("m2", {W1: np.transpose}, rf"{W1} has shape \[64, 48\].*\[48, 64\]"),
        ("m2", {W1: lambda w: w.astype(np.float32)}, f"{W1} is float32 but"),
        ("m2", {Q: lambda w: w.astype(np.int8)}, f"{Q}.*I8"),
        ("m2", {Q: lambda w: w.astype(ml_dtypes.float8_e5m2)}, f"{Q}.*F8_E5M2"),
        ("m2", {"lm_head.weight": lambda w: w.astype(ml_dtypes.float8_e4m3fn)}, "lm_head.weight is float8"),
        ("m2", {f"{Q}_scale_inv": np.ones((1, 1), np.float32)}, "no quantization_config"),
        ("m2-fp8", {f"{Q}_scale_inv": None}, f"{Q} is float8.*weight_scale_inv"),
        ("m2-fp8", {f"{W1}_scale_inv": None}, f"lacks.*{W1}_scale_inv"),
        ("m2-fp8", {f"{W1}_scale_inv": np.transpose}, f"{W1}_scale_inv has shape"),
        ("m2-fp8", {Q: lambda w: w.astype(np.float32)}, f"{Q} comes with"),
        ("m2-fp8", {f"{Q}_scale_inv": lambda s: s.astype(np.uint8)}, "scale_inv is uint8.*FP8 blocks"),
        ("m2", {"vision_tower.bias": ONE}, "unexpected.*vision_tower"),
        ("m3", {M3_Q.replace("q_proj.weight", "k_scale"): ONE}, "unexpected.*k_scale"),
        ("m3", {"vision_tower./../../bias": ONE}, "unexpected.*vision_tower"),
        ("m3", {f"{M3_W1}.input_global_scale": ONE}, "unexpected.*input_global_scale"),
        ("m3", {M3_Q: lambda w: w.view(np.uint8)[:, ::2]}, "q_proj.weight is uint8"),
        ("m3-mxfp8", {f"{M3_Q}_scale_inv": lambda s: s.astype(np.float32)}, "scale_inv is float32.*MXFP8"),
        ("m3-mxfp8", {f"{M3_W1}.weight_packed": np.ones((96, 32), np.uint8)}, "weight_packed.*moe_quant_algo"),
        ("m3-nvfp4", {f"{M3_W1}.weight_scale": lambda s: s.view(np.uint8)}, "weight_scale is uint8.*NVFP4"),
        ("m3-nvfp4", {f"{M3_W1}.weight_global_scale": None}, "lacks.*weight_global_scale"),
        ("m3-nvfp4", {f"{M3_W1}.weight_global_scale": np.ones(2, np.float32)}, r"has shape \[2\]"),
        ("m3-nvfp4", {f"{M3_W1}.weight_global_scale": np.squeeze}, "weight_global_scale.*in one shape"),
        ("m3-nvfp4", {f"{M3_W1}.weight": np.ones((96, 64), np.float32)}, r"unexpected.*w1\.weight"),
    ],
)
def test_wrong_tensor(tmp_path, assert_refused, model, changes, message):
    def edit(tensors):
        for name, change in changes.items():
            if change is None:
                del tensors[name]
            else:
                tensors[name] = change(tensors[name]) if callable(change) else change

    one_layer = {"num_hidden_layers": 1} | ({"moe_layer_freq": [1]} if model.startswith("m3") else {})
    assert_refused(tiny.write_checkpoint(tmp_path / "source", model, edit=edit, **one_layer), message)


@pytest.mark.parametrize(("model", "width", "message"), [("m3-mxfp8", 48, "MXFP8.*32"), ("m3-nvfp4", 40, "NVFP4.*16")])
def test_a_width_that_cuts_a_group_of_scales(tmp_path, assert_refused, model, width, message):
    assert_refused(tiny.write_checkpoint(tmp_path / "source", model, intermediate_size=width), message)


def test_a_config_for_another_size_gives_a_short_message(source, assert_refused):
    edit_json(source / "config.json", num_hidden_layers=62, attn_type_list=None)
    assert_refused(source, r"^.{,300} and 2,071 more")


def test_a_tensor_is_not_where_the_index_says(source, assert_refused):
    rename_shard(source, "model-00000-of-00004.safetensors")
    assert_refused(source, "lacks tensors that the index places in it")


@pytest.mark.parametrize("name", ["../{}", "sub/../../{}", "..\\{}", "{root}/{}", "C:{}"])
def test_a_shard_name_is_never_followed_out_of_its_folder(source, tmp_path, assert_refused, name):
    (source / "sub").mkdir()
    shutil.move(source / SHARD, tmp_path / SHARD)
    rename_shard(source, name.format(SHARD, root=tmp_path))
    assert_refused(source, "outside its folder")


def test_pickles_are_never_loaded(source, assert_refused):
    rename_shard(source, "pytorch_model.bin")
    (source / SHARD).rename(source / "pytorch_model.bin")
    assert_refused(source, "not a .safetensors file")
    for path in source.glob("model*"):
        path.unlink()
    assert_refused(source, "only pickled weights")


def test_a_checkpoints_own_code_is_never_run(source, tmp_path):
    (source / "modeling.py").write_text("raise SystemExit('the code ran')")
    edit_json(source / "config.json", auto_map={"AutoConfig": "modeling.Config"})
    assert open_checkpoint(convert_checkpoint(source, tmp_path / "out")).config == open_checkpoint(source).config


def test_names_that_are_not_checkpoints(source, tmp_path, assert_refused):
    assert_refused("", "empty")
    assert_refused(source / "config.json", "is a file")
    assert_refused(tmp_path, "no config.json")
    for path in (tmp_path / "typo", "typo", "./models/typo", "models/m2/typo"):
        assert_refused(path, "^There is no folder [^ ]*typo. Give")
