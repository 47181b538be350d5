"""`quantize="fp8"`."""

import json

import ml_dtypes
import numpy as np
import pytest

from convert import CheckpointError, convert_checkpoint, open_checkpoint, plan_conversion
from convert.config.dialects import parse_config
from convert.orbax import layout
from convert.quantizing.weights import quantized_config
from convert.tensors.table import expected_tensors, quantized_tensors
from minimax_jax import LLM, SamplingParams
from tests import tiny
from tests.convert.helpers import assert_same_bits, read_all, stacked, stored_tensors
from tests.shared import shared
from tests.support import exhaustive

FP8 = ml_dtypes.float8_e4m3fn
Q = "layers.0.self_attn.q_proj.weight"


def quantize(tmp_path, name, **changes):
    source = tiny.write_checkpoint(tmp_path / "source", name, **changes)
    checkpoint = open_checkpoint(convert_checkpoint(source, tmp_path / "out", quantize="fp8"))
    assert checkpoint.config == quantized_config(open_checkpoint(source).config, "fp8")
    assert checkpoint.tensors == expected_tensors(checkpoint.config)
    return {key: np.asarray(values) for key, values in read_all(checkpoint).items()}


def dequantized(arrays, name):
    *_, rows, columns = arrays[name].shape
    scales = arrays[f"{name}_scale_inv"].repeat(128, axis=-2).repeat(128, axis=-1)
    return arrays[name].astype(np.float64) * scales[..., :rows, :columns]


@pytest.mark.parametrize("name", ["hybrid", "m2", "m3"])
def test_weights_are_within_three_percent_and_the_rest_is_untouched(tmp_path, name, record_property):
    arrays, errors = quantize(tmp_path, name), []
    for key, original in stored_tensors(name).items():
        if any(word in key for word in ("norm", "moe.gate.", "correction_bias", "embed_tokens", "lm_head")):
            assert_same_bits({key: arrays[key]}, {key: original})
        else:
            assert arrays[key].dtype == FP8, key
            exact, matrix = original.astype(np.float64), (-2, -1)
            misses = np.linalg.norm(dequantized(arrays, key) - exact, axis=matrix)
            errors.append(np.max(misses / np.linalg.norm(exact, axis=matrix)))
    record_property("worst_error", float(max(errors)))
    assert max(errors) < 0.03


@pytest.mark.parametrize(
    ("piece_bytes", "tile_side", "dtype"), [(2**24, 256, ml_dtypes.bfloat16), (20_000, 50, np.float32)]
)
def test_each_block_has_its_own_scale_however_pieces_are_cut(tmp_path, monkeypatch, piece_bytes, tile_side, dtype):
    monkeypatch.setattr(layout, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(layout, "_TILE_SIDE", tile_side)
    written, random = {}, np.random.RandomState(0)

    def edit(tensors):
        for name, values in tensors.items():
            if ".experts." in name:
                gains = np.kron(10 ** random.uniform(-6, 6, (4, 4)), np.ones((128, 128)))
                tensors[name] = (values * gains[: len(values), : values.shape[1]]).astype(dtype)
        written.update(tensors)

    sizes = {"num_hidden_layers": 1, "num_local_experts": 3, "hidden_size": 270, "intermediate_size": 450}
    arrays = quantize(tmp_path, "m2", edit=edit, **sizes)
    for name in (f"layers.0.block_sparse_moe.experts.w{number}.weight" for number in (1, 2)):
        original = stacked(written)[name].astype(np.float32)
        for expert, row, column in np.ndindex(arrays[f"{name}_scale_inv"].shape):
            block = np.s_[expert, 128 * row : 128 * (row + 1), 128 * column : 128 * (column + 1)]
            scale = np.abs(original[block]).max() / np.float32(448)
            assert arrays[f"{name}_scale_inv"][expert, row, column] == scale
            assert arrays[name][block].tobytes() == (original[block] / scale).astype(FP8).tobytes()


@pytest.mark.parametrize("value", [0.0, 1e-30, -3e38])
def test_blocks_at_the_ends_of_the_range(tmp_path, value):
    arrays = quantize(tmp_path, "m2", edit=lambda tensors: tensors[f"model.{Q}"].fill(value), num_hidden_layers=1)
    np.testing.assert_allclose(dequantized(arrays, Q), value, rtol=0.01)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_named(tmp_path, value):
    with pytest.raises(CheckpointError, match=f"{Q} holds NaN or infinity"):
        quantize(tmp_path, "m2", edit=lambda tensors: tensors[f"model.{Q}"].put(77, value), num_hidden_layers=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("quantize", "message"), [("fp8", "already quantized"), ("int3", "'int3', which is not")])
def test_what_cannot_be_quantized_is_refused_before_writing(fp8_folders, tmp_path, quantize, message):
    for call in (plan_conversion, convert_checkpoint):
        with pytest.raises(CheckpointError, match=message):
            call(fp8_folders["hf"], tmp_path / "out", quantize=quantize)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["hybrid", *exhaustive("m2", "m3")])
def test_the_result_generates_as_its_dequantized_weights_do(tmp_path, name):
    arrays = quantize(tmp_path, name, num_hidden_layers=2)

    def edit(tensors):
        for released in tensors:
            (key,) = stacked({released: tensors[released]}) or [""]
            if f"{key}_scale_inv" in arrays:
                expert = int(released.split(".")[-3]) if ".experts." in key else ...
                tensors[released] = dequantized(arrays, key)[expert].astype(np.float32)

    plain = tiny.write_checkpoint(tmp_path / "plain", name, edit=edit, num_hidden_layers=2)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    ours, expected = (
        LLM(str(folder), dtype="float32", tensor_parallel_size=devices, max_model_len=128, max_num_seqs=1)
        .generate(["Hello"], params)[0]
        .outputs[0]
        .token_ids
        for folder, devices in [(tmp_path / "out", 2), (plain, 1)]
    )
    assert len(ours) == 8
    assert ours == expected


def test_m1_in_fp8_takes_little_more_than_a_byte_a_parameter():
    config = parse_config(json.loads(shared("configs/MiniMax-M1-80k.json").read_text()))
    tensors = quantized_tensors(quantized_config(config, "fp8"), expected_tensors(config))
    assert tensors == expected_tensors(quantized_config(config, "fp8"))
    assert 1 < sum(spec.nbytes for spec in tensors.values()) / 456_089_655_296 < 1.01
