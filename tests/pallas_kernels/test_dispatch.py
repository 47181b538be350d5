"""The choice between XLA and Pallas, and the check that tests rely on to find races."""

import logging
import types

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import dispatch
from pallas_kernels.lightning import lightning_decode, select_kernels
from tests.interpreter import needs_pallas, race_free

RELEASED = {"head_dim": 128, "dtype": jnp.bfloat16}


def gpu(kind):
    return types.SimpleNamespace(device_kind=kind)


@pytest.fixture(autouse=True)
def _forget_choices(caplog, monkeypatch):
    caplog.set_level(logging.INFO, dispatch.logger.name)
    monkeypatch.setattr(dispatch, "_failures", {})
    dispatch._log_once.cache_clear()


@needs_pallas
@pytest.mark.parametrize("device", [gpu("NVIDIA A100-SXM4-80GB"), gpu("NVIDIA B200"), gpu("AMD Instinct MI300X")])
def test_auto_takes_xla_on_other_devices_and_says_why_once(device, caplog):
    assert [select_kernels("auto", **RELEASED, device=device) for _ in range(2)] == ["xla", "xla"]
    assert caplog.text.count("XLA, because the kernels need a Hopper GPU") == 1


@needs_pallas
@pytest.mark.parametrize("kind", ["cpu", "NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA GH200 480GB", "NVIDIA H20-3e"])
def test_either_version_can_be_forced(kind):
    assert select_kernels("pallas", **RELEASED, device=gpu(kind)) == "pallas"
    assert select_kernels("xla", **RELEASED, device=gpu(kind)) == "xla"


@needs_pallas
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"head_dim": 64}, "heads 128 wide, not 64"),
        ({"dtype": jnp.float32}, "not float32"),
        ({"device": gpu("NVIDIA GeForce RTX 4090")}, "the device is NVIDIA GeForce RTX 4090"),
    ],
)
def test_pallas_refuses_what_auto_gives_to_xla(change, cause, caplog):
    settings = RELEASED | {"device": gpu("NVIDIA H100 PCIe")} | change
    with pytest.raises(ValueError, match=cause):
        select_kernels("pallas", **settings)
    assert select_kernels("auto", **settings) == "xla"
    assert cause in caplog.text


def test_pallas_refuses_an_old_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r"need jax 0\.11\.2 or later"):
        select_kernels("pallas", **RELEASED)


def test_no_version_takes_integers():
    with pytest.raises(ValueError, match="float32, bfloat16 or float16, got int8"):
        select_kernels("xla", head_dim=128, dtype=jnp.int8)


@needs_pallas
@pytest.mark.interpreted
def test_an_op_by_itself_is_checked_at_its_first_call_even_under_jit(caplog, monkeypatch):
    """The child interprets the real kernel."""
    ran, run_checks = [], dispatch.run_checks
    monkeypatch.setattr(dispatch, "_device_obstacle", lambda kind: None)
    monkeypatch.setattr(dispatch, "run_checks", lambda checks, device: ran.extend(checks) or run_checks(checks, device))
    for rows in (2, 5):
        x, index = jnp.ones((rows, 1, 128), jnp.bfloat16), jnp.zeros(rows, jnp.int32)
        traced = jax.jit(lightning_decode).trace(x, x, x, jnp.ones(1), jnp.ones((1, 1, 128, 128)), index, index)
        assert "callback" in str(traced.jaxpr)
    assert [(check.shapes, check.step) for check in ran] == [(("decode", 1, "bfloat16"), (2, 2))]
    assert "lightning attention: Pallas" in caplog.text


@needs_pallas
@pytest.mark.parametrize("count", [78, 114])
def test_the_sms_are_those_of_the_device(count):
    device = jax.sharding.AbstractDevice("NVIDIA H20", count, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("gpu",), abstract_device=device)):
        assert dispatch.multiprocessors() == count
    assert dispatch.multiprocessors() == 132


@needs_pallas
def test_auto_does_not_trust_kernels_that_it_cannot_check():
    with pytest.warns(RuntimeWarning, match="no such device"):
        assert select_kernels("auto", **RELEASED, device=gpu("NVIDIA H100 PCIe")) == "xla"


@needs_pallas
def test_race_free_fails_when_nothing_is_interpreted():
    with pytest.raises(AssertionError, match="no kernel ran"), race_free():
        pass


@needs_pallas
def test_race_free_finds_a_race_in_a_launch_before_the_last():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    @dispatch.launcher
    def copy_twice(x, *, interpret):
        for early in (True, False):

            def copy(source, target, smem, arrived, early=early):
                plgpu.copy_gmem_to_smem(source, smem, arrived)
                if early:
                    target[...] = smem[...]
                plgpu.barrier_wait(arrived)
                target[...] = smem[...]

            scratch = [plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()]
            x = plgpu.kernel(copy, out_type=jax.typeof(x), scratch_types=scratch, interpret=interpret)(x)
        return x

    # From jax 0.12 the interpreter raises by itself.
    with (
        pytest.raises((AssertionError, jax.errors.JaxRuntimeError), match=r"(?i)found a race|race detected"),
        race_free(),
    ):
        jax.device_get(copy_twice(jnp.ones(128)))
