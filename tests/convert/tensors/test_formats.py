"""The community's builds as files: their values, their way back out, and what is refused."""

import json

import numpy as np
import pytest

from convert import CheckpointError, convert_checkpoint, open_checkpoint
from convert.config.dialects import parse_config
from convert.metadata import open_metadata
from convert.tensors.dequantizing import DequantizedWeights
from convert.tensors.repacking import Repacking
from convert.tensors.table import expected_tensors
from convert.tensors.weights import whole
from tests import tiny
from tests.convert.helpers import edit_json, read_all
from tests.convert.test_export import assert_round_trip
from tests.shared import shared
from tests.tiny_builds import BUILDS, FLOAT4, FLOAT8, GPTQ, INT4, MXFP4, NVFP4, QUARK, compressed, write_build

W2 = "model.layers.1.block_sparse_moe.experts.2.w2."


def values(folder):
    checkpoint = open_checkpoint(folder)
    weights = DequantizedWeights(checkpoint._weights, checkpoint.config)
    return {name: weights.unrounded(name, whole(spec)) for name, spec in weights.tensors.items()}


def assert_same_values(folder, exact):
    found, expected = values(folder), read_all(open_checkpoint(exact))
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], np.float32(expected[name]), rtol=3e-7, err_msg=name)


@pytest.mark.parametrize("name", BUILDS)
def test_a_build_has_its_exact_values_in_both_formats_and_comes_back_bit_for_bit(name, tmp_path):
    build, exact = write_build(tmp_path, name)
    assert_round_trip(build, tmp_path)
    assert_same_values(build, exact)
    assert_same_values(tmp_path / "orbax", exact)


@pytest.mark.parametrize("name", BUILDS)
def test_the_config_alone_implies_the_tensors_in_memory(name, tmp_path):
    found = open_checkpoint(write_build(tmp_path, name)[0])
    implied = Repacking(found.config, expected_tensors(found.config)).tensors
    assert {key: spec.shape for key, spec in implied.items()} == {
        key: spec.shape for key, spec in found.repacked().tensors.items()
    }


@pytest.mark.parametrize("name", ["awq", "gptq", "int4"])
def test_a_box_may_cut_the_files_words_either_way(name, tmp_path):
    weights = open_checkpoint(write_build(tmp_path, name)[0]).repacked()._weights
    packed, box = "layers.1.block_sparse_moe.experts.w2.weight_packed", (slice(1, 3), slice(5, 18), slice(3, 8))
    np.testing.assert_array_equal(weights.read(packed, box), weights.read(packed, whole(weights.tensors[packed]))[box])


@pytest.mark.parametrize("ignore", [[], ["re:.*"]])
def test_the_files_decide_what_is_quantized_and_not_the_skip_list(ignore, tmp_path):
    assert_same_values(*write_build(tmp_path, "int4", settings={"ignore": ignore}))


def test_an_expert_may_lack_its_input_scale(tmp_path):
    build, exact = write_build(tmp_path, "modelopt", edit=lambda tensors: tensors.pop(W2 + "input_scale"))
    assert_round_trip(build, tmp_path)
    assert_same_values(tmp_path / "orbax", exact)


def test_settings_in_two_files_are_joined_and_must_agree(tmp_path):
    build, exact = write_build(tmp_path, "gptq-act-order")
    edit_json(build / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert_same_values(build, exact)
    edit_json(build / "config.json", quantization_config={"quant_method": "gptq", "desc_act": False})
    with pytest.raises(CheckpointError, match=r"desc_act to false and quantize_config\.json sets desc_act to true"):
        open_checkpoint(build)


@pytest.mark.parametrize(
    ("name", "settings", "edit", "message"),
    [
        ("gptq", {"sym": True}, None, "qzeros has zero points other than 8.* set sym to false"),
        ("gptq-act-order", {"desc_act": False}, None, "g_idx scatters its groups.* set desc_act to true"),
        ("gptq-act-order", {}, lambda tensors: tensors[W2 + "g_idx"].put(3, 2), "names a group outside the 2"),
        ("gptq-act-order", {}, lambda tensors: tensors.pop(W2 + "g_idx"), r"lacks .*experts\.2\.w2\.g_idx"),
        ("gptq-act-order", {"bits": 3}, None, r"quantize_config\.json sets bits to 3"),
        ("awq", {"group_size": 64}, None, r"q_proj\.scales has shape \[2, 128\], but config\.json implies \[1, 128\]"),
        ("awq", {"group_size": 128}, None, "64 columns, but AWQ needs a multiple of 128"),
        ("int4", compressed(("Linear", INT4)), None, r"unexpected .*weight_zero_point"),
        ("modelopt", {}, lambda tensors: tensors.update({W2 + "pre_quant_scale": np.ones(64)}), "pre_quant_scale"),
        (
            "quark",
            {},
            lambda tensors: tensors.update({name.replace(".w1.", ".gate_proj."): tensors[name] for name in tensors}),
            "experts named gate_proj",
        ),
    ],
)
def test_tensors_that_belie_their_settings_are_refused(name, settings, edit, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        values(write_build(tmp_path, name, edit, settings)[0])


ROTATION = {"config_groups": {"R4": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method to "bitsandbytes"'),
        ({"quant_method": "awq", "version": "gemv"}, 'version to "gemv"'),
        ({"quant_method": "awq", "zero_point": False}, "zero_point to false"),
        ({"quant_method": "awq", "bits": 8}, "bits to 8"),
        ({"quant_method": "awq", "group_size": 12}, "group_size to 12"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format to "marlin"'),
        (GPTQ | {"lm_head": True}, "lm_head to true"),
        (GPTQ | {"dynamic": {"+:.*w2": {"bits": 8}}}, "w2.bits to 8"),
        (GPTQ | {"quant_method": "auto-round", "data_type": "mx_fp"}, 'data_type to "mx_fp"'),
        (compressed(("Linear", INT4 | {"num_bits": 8})), "num_bits to 8"),
        (compressed(("Linear", INT4), format="marlin-24"), 'format to "marlin-24"'),
        (compressed(("Linear", INT4), transform_config=ROTATION), r'apply\[1\].location to "input"'),
        (compressed(("Linear", INT4), sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        (compressed(("Linear", FLOAT8 | {"symmetric": False})), "symmetric to false"),
        (compressed(("Linear", FLOAT4 | {"strategy": "tensor_group", "group_size": 32})), "group_size to 32"),
        (compressed(("Linear", INT4), ignore="lm_head"), "ignore .* must be a list of strings"),
        (compressed(("Linear", INT4), ignore=["re:("]), "pattern of module names"),
        (compressed(("Linear", INT4), ignore=[r"re:((.|..)*)*\1\1(?<=!)"]), "timed out"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, 'quant_algo to "NVFP4_AWQ"'),
        (NVFP4 | {"pre_quant_scale": True}, "pre_quant_scale to true"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "W4A8_AWQ"}}}, "x.quant_algo"),
        (QUARK | {"global_quant_config": {"weight": MXFP4 | {"dtype": "fp6_e2m3"}}}, 'dtype to "fp6_e2m3"'),
        (QUARK | {"layer_quant_config": {"*w2": {"weight": {"dtype": "int8"}}}}, 'w2.weight.dtype to "int8"'),
        (QUARK | {"algo_config": [{"name": "rotation", "r4": True}]}, "r4 to true"),
    ],
)
def test_a_variant_is_refused_by_name_from_its_config(settings, named):
    with pytest.raises(CheckpointError, match=named):
        expected_tensors(parse_config(tiny.make_config("m2", intermediate_size=64, quantization_config=settings)))


@pytest.mark.parametrize(("name", "gibibytes"), [("M2-AWQ", 112.4), ("M2.5-ModelOpt-NVFP4", 125.2)])
def test_the_published_configs_give_their_builds_sizes(name, gibibytes):
    tensors = open_metadata(shared(f"configs/unsupported-{name}.json")).tensors
    assert sum(spec.nbytes for spec in tensors.values()) / 2**30 == pytest.approx(gibibytes, abs=0.5)


def test_m3_may_keep_its_settings_in_its_text_config(tmp_path):
    build, exact = write_build(tmp_path, "int4")
    config = json.loads((build / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (build / "config.json").write_text(json.dumps(config))
    assert_same_values(convert_checkpoint(build, tmp_path / "orbax"), exact)
