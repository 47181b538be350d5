"""The check that "auto" makes: its inputs, its measure and what it remembers. Faults are in model/test_auto.py."""

import types

import jax
import numpy as np
import pytest

from pallas_kernels import checking
from pallas_kernels.attention import selection as attention
from pallas_kernels.checking import Check, relative_error
from pallas_kernels.lightning import selection as lightning
from pallas_kernels.matmul import selection as matmul
from pallas_kernels.sparse import selection as sparse
from tests.interpreter import needs_pallas, race_free

BF16, E4M3 = "bfloat16", "float8_e4m3fn"
FP8 = ["FP8 blocks", 128, 128, [128, 128]]
SAMPLES = {
    "lightning prefill": (lightning._sample, "prefill", 1, BF16, 140, 4),
    "lightning decode": (lightning._sample, "decode", 1, BF16, 4, 4),
    "paged prefill": (attention._sample, "prefill", 1, 1, BF16, BF16, 40, 3, 3),
    "paged decode": (attention._sample, "decode", 2, 1, BF16, E4M3, 3, 3, 3),
    "block selection": (sparse._selection_sample, [128, 2, 0, 1], 2, BF16, 20, 3, 5),
    "sparse prefill": (sparse._attention_sample, 2, 1, BF16, E4M3, 2, 12, 3, 3),
    "sparse decode": (sparse._attention_sample, 2, 1, BF16, BF16, 4, 3, 3, 3),
    "projection": (matmul._sample, BF16, [["MXFP8", 64, 128, [1, 32]]], False, None, None, 0, 3),
    "dense MLP": (matmul._sample, BF16, [FP8] * 3, True, [1.702, 2.0, 1.0], None, 0, 70),
    "experts": (matmul._sample, BF16, [FP8] * 3, True, [1.0, None, 0.0], [2, 8, 2], 0, 5),
    "experts with an adapter": (matmul._sample, BF16, [[BF16, 128, 128]] * 3, False, [1.0, None, 0.0], [2, 8, 2], 4, 5),
}


@needs_pallas
@pytest.mark.interpreted
@pytest.mark.parametrize("name", SAMPLES)
def test_sound_kernels_pass_with_room_to_spare(name, record_property):
    sample, *arguments = SAMPLES[name]
    with race_free():
        actual = jax.device_get(sample("pallas", *arguments))
    expected = jax.device_get(sample("xla", *arguments))
    assert all(array[0].any() for array in expected)
    error = float(np.max([relative_error(*pair) for pair in zip(actual, expected, strict=True)]))
    record_property("error", error)
    assert error < checking.TOLERANCE / 4


def test_one_wrong_row_among_many_shows_even_if_it_is_small():
    expected = np.random.default_rng(0).normal(size=(2048, 128)).astype(np.float32)
    expected[5] /= 50
    expected[6] = 0
    assert relative_error(expected, expected) == 0
    for row, wrong in [(5, 1.1 * expected[5]), (6, expected[5]), (7, np.nan)]:
        actual = expected.copy()
        actual[row] = wrong
        assert not relative_error(actual, expected) <= checking.TOLERANCE
    assert relative_error(np.arange(1000), np.arange(1000).clip(1)) > checking.TOLERANCE


def gpu(kind="NVIDIA H100 PCIe"):
    return types.SimpleNamespace(device_kind=kind, core_count=114, client=types.SimpleNamespace(platform_version="13"))


@pytest.mark.parametrize("change", ["GPU", "driver", "jax", "source", "shapes", "step"])
def test_a_pass_is_remembered_until_something_changes(change, tmp_path, monkeypatch):
    (kernel := tmp_path / "source/op/kernel.py").parent.mkdir(parents=True)
    kernel.write_text("sound")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(checking, "_SOURCE", tmp_path / "source")
    monkeypatch.setattr(checking, "_driver_version", lambda: "580.1")
    check, device = Check("op", lightning._sample, (8,), (1,)), gpu()
    checking._Passes(device).add([check])
    assert check in checking._Passes(device)

    if change == "GPU":
        device = gpu("NVIDIA H20")
    elif change == "driver":
        monkeypatch.setattr(checking, "_driver_version", lambda: "580.2")
    elif change == "jax":
        monkeypatch.setattr(jax, "__version__", "1.0")
    elif change == "source":
        kernel.write_text("edited")
    else:
        check = check._replace(**{change: (2,)})
    assert check not in checking._Passes(device)


def test_a_child_that_gets_another_device_does_not_pass_the_kernels():
    assert "cannot open the GPU" in checking._failure("NVIDIA H200", lambda choice: [np.ones(1)], [])
