"""Checkpoints in the released layouts, with logits that were computed outside this repository."""

import numpy as np
import pytest

from convert import convert_checkpoint
from tests.shared import shared
from tests.support import exhaustive, small_llm

HEADS = {"m1": 8, "text01-hf": 8, "m2-fp8": 4, "m3": 8, "m3-mxfp8": 8, "m3.1-nvfp4": 8, "m3-mxfp8-head128": 4}
USUAL = {"m1": 8, "text01-hf": 1, "m2-fp8": 4, "m3": 1, "m3-mxfp8": 2, "m3.1-nvfp4": 1}
HEADS |= {"m2-awq": 4, "m2-modelopt": 4, "m3-int4": 8}
USUAL |= {"m2-awq": 2, "m2-modelopt": 1, "m3-int4": 1}
MESHES = [
    pytest.param(name, devices, marks=[] if devices == USUAL.get(name) else [pytest.mark.exhaustive])
    for name, heads in HEADS.items()
    for devices in (1, 2, 4, 8)
    if devices <= heads
]


@pytest.mark.slow
@pytest.mark.parametrize("converted", [False, *exhaustive(True)])
@pytest.mark.parametrize(("name", "devices"), [*MESHES, ("text01-head128", 2), *exhaustive(("m2-fp8-head128", 2))])
def test_float32_logits_directly_and_after_conversion(name, devices, converted, tmp_path, record_property):
    folder = shared(f"samples/{name}")
    with np.load(folder / "expected.npz") as values:
        tokens, expected = values["tokens"], values["logits"]
    source = convert_checkpoint(folder, tmp_path / "orbax") if converted else folder
    llm = small_llm(source, tensor_parallel_size=devices, max_model_len=len(tokens), max_num_batched_tokens=len(tokens))
    errors = [np.abs(llm.logits(tokens, chunk_size) - expected).max() for chunk_size in (None, 37, 1)]
    record_property("largest error", float(np.max(errors)))
    assert np.max(errors) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices"), exhaustive(("m2-awq", 2), ("m2-awq", 4), ("m2-modelopt", 4), ("m3-int4", 8))
)
def test_4_bit_samples_with_every_expert_split_through_its_groups(name, devices):
    with np.load((folder := shared(f"samples/{name}")) / "expected.npz") as values:
        llm = small_llm(folder, tensor_parallel_size=devices, expert_parallel_size=1)
        np.testing.assert_allclose(llm.logits(values["tokens"]), values["logits"], atol=1e-4, rtol=0)
