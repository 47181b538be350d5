"""Each fault is planted for the whole verification, the float32 reference included, as a real one would be."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.precision import faults
from minimax_jax.engine.worker import steps
from minimax_jax.model import stack
from minimax_jax.model.collectives import group_size, shard_index
from minimax_jax.model.layers import lightning, moe, softmax
from minimax_jax.verify.checks import round_trip
from tests import tiny
from tests.verify.helpers import findings, row, verify


def test_bfloat16_decay(hybrid):
    with faults.bfloat16_decay():
        report = verify(hybrid, layers=1)
    assert report.failures == ["decay"], findings(report)
    assert "in decoding" in row(report, "decay").finding


def test_bfloat16_state(hybrid):
    with faults.bfloat16_state():
        report = verify(hybrid, layers=1)
    assert report.failures == ["state"], findings(report)
    assert row(report, "state").figures["narrow_share"] == 1


def test_bfloat16_logits(m2):
    with faults.bfloat16_logits():
        report = verify(m2)
    assert report.failures == ["logits"], findings(report)


def test_fnuz_bytes_read_as_fn(hybrid):
    with faults.fnuz_read_as_fn():
        report = verify(hybrid, layers=2, kv_cache_dtype="fp8_e4m3fnuz")
    assert row(report, "cache").verdict == "fail"
    assert "reads 0x40 as 2, not 1" in row(report, "cache").finding
    assert row(report, "layers").figures["first"] == 1
    assert not {"decay", "state", "router", "logits"} & set(report.failures), findings(report)
    assert '"error": null' in report.to_json()


@pytest.mark.live
def test_full_head_rope(hybrid):
    with faults.full_head_rope():
        report = verify(hybrid, against_transformers=True)
    assert report.failures == ["transformers"], findings(report)
    assert "first at layer 1 (softmax)" in row(report, "transformers").finding
    assert "RoPE" in row(report, "transformers").finding


@pytest.mark.slow
def test_bfloat16_router(m2):
    with faults.bfloat16_router():
        report = verify(m2)
    assert report.failures == ["router"], findings(report)


@pytest.mark.slow
def test_a_router_that_is_given_a_rounded_input(m2):
    def narrow(original, self, h, *rest):
        return original(self, faults.to_bfloat16(h), *rest)

    with faults.planted(moe.MoE, {"__call__": narrow}):
        report = verify(m2)
    assert report.failures == ["router"], findings(report)
    assert "input is rounded" in row(report, "router").finding


@pytest.mark.slow
def test_rounded_slopes_which_every_run_shares(hybrid):
    with faults.planted(stack, {"decay_slopes": lambda original, *args: faults.to_bfloat16(original(*args))}):
        report = verify(hybrid, dtype="float32")
    assert report.failures == ["decay"], findings(report)


@pytest.mark.slow
def test_bfloat16_decay_also_shows_as_drift_in_a_long_run(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "dense")
    with faults.bfloat16_decay():
        report = verify(folder, tokens=2000)
    assert {"decay", "drift"} <= set(report.failures), findings(report)
    assert row(report, "prefill").verdict == "pass"


@pytest.mark.slow
def test_a_decoding_step_that_misses_its_own_token(m2):
    def decode(original, q, cache, table, ends, **options):
        return original(q, cache, table, jnp.maximum(ends - 1, 1), **options)

    with faults.planted(softmax, {"paged_decode": decode}):
        report = verify(m2)
    assert {"decode", "drift", "layers"} <= set(report.failures), findings(report)
    assert row(report, "prefill").verdict == "pass"


@pytest.mark.slow
def test_a_norm_taken_on_each_device_alone(m2):
    with faults.planted(softmax, {"sum_over_group": lambda _, x: group_size() * x}):
        report = verify(m2, tensor_parallel_size=2)
    assert "sharding" in report.failures, findings(report)
    assert row(report, "sharding").figures["first"] == 0


@pytest.mark.slow
def test_one_device_that_writes_other_bytes(m2):
    def write(original, cache, k, *rest):
        cache = original(cache, k, *rest)
        return cache._replace(keys=lax.select(shard_index("heads") == 1, -cache.keys, cache.keys))

    with faults.planted(round_trip, {"write_pages": write}):
        cache = row(verify(m2, tensor_parallel_size=2, kv_cache_dtype="fp8_e4m3fn"), "cache")
    (fault,) = cache.figures["faults"]
    assert cache.verdict == "fail"
    assert fault.lower() == "on cpu:1, a key of 1 is written as 0xb8, not 0x38"


@pytest.mark.slow
@pytest.mark.interpreted
def test_a_kernel_that_is_slightly_wrong(checkpoint):
    pytest.importorskip("jax", minversion="0.11.2")

    def prefill(original, q, k, v, *rest, kernels):
        skew = np.linspace(0.95, 1.05, v.shape[-1]) if kernels == "pallas" else 1
        return original(q, k, (v * skew).astype(v.dtype), *rest, kernels=kernels)

    with faults.planted(lightning, {"lightning_prefill": prefill}):
        report = verify(checkpoint("head128"), tokens=16, layers=1, kernels="pallas")
    assert report.failures == ["pallas"], findings(report)


def test_the_step_that_ships_is_the_one_that_is_judged(m2):
    def step(original, *arguments, **options):
        *state, forwarded, uncommitted = original(*arguments, **options)
        return *state, forwarded._replace(logits=faults.to_bfloat16(forwarded.logits)), uncommitted

    with faults.planted(steps, {"forward_step": step}):
        report = verify(m2)
    assert report.failures == ["logits"], findings(report)


@pytest.mark.slow
def test_wrong_blocks_are_reported_apart_from_the_arithmetic(checkpoint):
    def select(original, index_q, cache, *rest, **options):
        return original(-index_q if len(cache.keys) else index_q, cache, *rest, **options)

    with faults.planted(softmax, {"select_blocks": select}):
        report = verify(checkpoint("m3"), tokens=200)
    assert report.failures == ["blocks"], findings(report)
