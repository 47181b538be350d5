"""`convert --quantize int4`."""

import json

import numpy as np
import pytest

from convert import CheckpointError, convert_checkpoint, export_checkpoint, open_checkpoint, plan_conversion
from convert.orbax import layout
from convert.orbax.writing import save_checkpoint
from convert.tuning import merged, small_files
from tests import tiny
from tests.convert.helpers import assert_same_bits, contents, read_all
from tests.convert.tensors.test_formats import values
from tests.shared import shared
from tests.support import relative_errors, small_llm
from tests.tiny_builds import BF16, SIZES, write_build

W1 = "layers.1.block_sparse_moe.experts.w1.weight"


def rounded(groups, steps):
    scales = np.float32((np.abs(groups).max(-1, keepdims=True) / steps).astype(BF16))
    return np.rint(groups / scales).clip(-8, 7) * scales


@pytest.mark.parametrize("name", ["hybrid", "m2-fp8", "m3-mxfp8"])
def test_no_group_is_worse_than_plain_rounding_and_only_routed_experts_change(name, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", name, **SIZES)
    converted = convert_checkpoint(source, tmp_path / "int4", quantize="int4")
    before, after, stored = values(source), values(converted), open_checkpoint(converted).tensors
    assert before.keys() == after.keys()
    for key in before:
        if ".experts." not in key:
            np.testing.assert_array_equal(after[key], np.float32(before[key].astype(stored[key].dtype)))
            assert stored[key].dtype.itemsize > 1
            continue
        groups = before[key].reshape(-1, 32)
        ours, plain = (((each - groups) ** 2).sum(1) for each in (after[key].reshape(-1, 32), rounded(groups, 7.5)))
        assert (ours <= plain * 1.0001).all()
        assert ours.sum() < 0.9 * plain.sum()
        assert stored[key + "_packed"].nbytes + stored[key + "_scale"].nbytes == groups.size * 4.5 / 8


def test_it_resumes_to_the_same_bytes_whatever_the_pieces(tmp_path, monkeypatch):
    source = tiny.write_checkpoint(tmp_path / "source", "m2-fp8")
    usual = convert_checkpoint(source, tmp_path / "usual", quantize="int4")
    monkeypatch.setattr(layout, "PIECE_BYTES", 1000)
    monkeypatch.setattr(layout, "_TILE_SIDE", 23)

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    small = tiny.write_checkpoint(tmp_path / "small", "m2", num_hidden_layers=1, **SIZES)
    with pytest.raises(KeyboardInterrupt):
        convert_checkpoint(small, tmp_path / "resumed", quantize="int4", progress=interrupt)
    assert plan_conversion(small, tmp_path / "resumed", quantize="int4").finished_bytes
    resumed = convert_checkpoint(small, tmp_path / "resumed", quantize="int4")
    assert contents(resumed) == contents(convert_checkpoint(small, tmp_path / "at once", quantize="int4"))
    monkeypatch.setattr(layout, "PIECE_BYTES", 30_000)
    cut = convert_checkpoint(source, tmp_path / "cut", quantize="int4")
    assert_same_bits(read_all(open_checkpoint(cut)), read_all(open_checkpoint(usual)))


@pytest.mark.parametrize("value", [0, 1e-40, 3e38, np.nan])
def test_extreme_weights_are_kept_or_refused(value, tmp_path):
    def edit(tensors):
        tensors["model." + W1.replace("experts", "experts.0")].fill(value)

    source = tiny.write_checkpoint(tmp_path / "source", "m2", edit=edit, **SIZES)
    if np.isnan(value):
        with pytest.raises(CheckpointError, match=f"{W1} holds NaN"):
            convert_checkpoint(source, tmp_path / "int4", quantize="int4")
    else:
        found = values(convert_checkpoint(source, tmp_path / "int4", quantize="int4"))[W1][0]
        np.testing.assert_allclose(found, value, rtol=0.01, atol=1e-38)


def test_4_bit_sources_and_widths_that_cut_a_group_are_refused(checkpoint, tmp_path):
    for source, message in [(write_build(tmp_path, "awq")[0], "names AWQ"), (checkpoint("m2"), "a multiple of 32")]:
        with pytest.raises(CheckpointError, match=message):
            convert_checkpoint(source, tmp_path / "int4", quantize="int4")
    assert not list(tmp_path.glob("int4*"))


@pytest.mark.live
@pytest.mark.parametrize("name", ["m2-fp8-head128", "m3-mxfp8-head128"])
def test_transformers_loads_the_export_and_agrees(name, tmp_path, monkeypatch, record_property):
    """compressed-tensors rounds each value to its scale's dtype, so ours are rounded too for the strict comparison."""
    import torch
    import transformers.integrations.compressed_tensors

    if name.startswith("m3"):
        # transformers drops the plain gate and up matrices that it should join, in any build of this kind.
        convert = (op := transformers.integrations.compressed_tensors.CompressedTensorsDequantize).convert

        def keeping_plain(self, tensors, *arguments, **options):
            return convert(self, tensors, *arguments, **options) or tensors

        monkeypatch.setattr(op, "convert", keeping_plain)
    converted = convert_checkpoint(shared(f"samples/{name}"), tmp_path / "int4", quantize="int4")
    exported, tokens = export_checkpoint(converted, tmp_path / "hf"), list(b"Once upon a time. " * 3)
    assert json.loads((exported / "config.json").read_text())["quantization_config"]["format"] == "pack-quantized"
    kind = transformers.AutoModelForCausalLM if name.startswith("m2") else transformers.AutoModelForImageTextToText
    model = kind.from_pretrained(exported, dtype=torch.float32)
    torch.nn.Module.float(model)  # Its experts stay in bfloat16 otherwise.
    theirs = model(torch.tensor([tokens])).logits[0].detach().numpy()
    plain = merged(open_checkpoint(exported), "This test")
    save_checkpoint(tmp_path / "rounded", plain._weights, small_files(plain))
    as_stored, as_rounded = (small_llm(folder).logits(tokens) for folder in (exported, tmp_path / "rounded"))
    record_property(
        "errors", (float(np.median(relative_errors(theirs, as_stored))), float(np.abs(theirs - as_rounded).max()))
    )
    assert np.median(relative_errors(theirs, as_stored)) < 0.01
    assert np.abs(theirs - as_rounded).max() < 1e-4
