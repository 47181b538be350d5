"""The engine's steps, compiled for GPUs that are not here."""

import json
import re
import types
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from benchmarks.released_sizes import faults
from convert.lora.adapters import adapter_tensors
from minimax_jax.engine.worker.buckets import Bucket
from minimax_jax.engine.worker.packing import pack
from minimax_jax.engine.worker.programs import Programs
from minimax_jax.model.sharding import make_mesh
from minimax_jax.planning import hlo
from minimax_jax.planning.compiling import compile_step
from minimax_jax.planning.plan import make_plan
from pallas_kernels import dispatch
from tests import h100, tiny
from tests.planning.released import M1, M2, M2_EAGLE3, deploy, dspark, m3
from tests.support import exhaustive


@pytest.fixture
def _compiler(monkeypatch):
    h100.need_compiler()
    monkeypatch.delenv("XLA_FLAGS")  # The other tests turn optimisation down.


@pytest.mark.h100
@pytest.mark.usefixtures("_compiler")
@pytest.mark.parametrize(
    ("config", "count", "quantize", "collectives"),
    [
        (M1 | {"num_hidden_layers": 8, "attn_type_list": M1["attn_type_list"][:8]}, 8, "fp8", 7 * 3 + 2),
        # Six are the fewest layers whose cache fills the GPUs, as a whole model's does.
        (M2 | {"num_hidden_layers": 6, "attn_type_list": [1] * 6}, 4, None, 6 * 3),
        (m3(schedule=[0, 1, 1]), 8, None, 3 * 2),
        *exhaustive(
            (M1, 8, "fp8", 70 * 3 + 10 * 2), (M2, 4, None, 62 * 3), (m3(), 8, None, 60 * 2), (M2, 2, "int4", 62 * 3)
        ),
    ],
    ids=["M1", "M2", "M3", "M1 at full depth", "M2 at full depth", "M3 at full depth", "M2 in int4"],
)
def test_a_decode_step_is_as_planned(config, count, quantize, collectives, record_property):
    deployment = deploy(config, count, quantize=quantize)
    step, layers = compile_step(deployment, "decode"), deployment.config.num_layers
    record_property("compiled", repr(step))
    assert faults(step, make_plan(deployment), layers) == []
    assert sum(step.collectives.values()) == collectives + 2
    assert step.kernel_launches >= 3 * layers


@pytest.mark.h100
@pytest.mark.usefixtures("_compiler")
@pytest.mark.exhaustive
def test_an_adapter_keeps_the_experts_on_their_kernels():
    plain = deploy(M2 | {"num_hidden_layers": 2, "attn_type_list": [1] * 2}, 8)
    step = compile_step(replace(plain, tensors=plain.tensors | adapter_tensors(plain.config, 16)), "decode")
    assert step.kernel_launches >= compile_step(plain, "decode").kernel_launches
    assert not step.model.host_waits


@pytest.mark.h100
@pytest.mark.usefixtures("_compiler")
def test_groups_add_one_gather_and_one_reduce_scatter_to_a_layer():
    deployment = deploy(m3("m3", schedule=[0, 1, 1]), 4, groups=4)
    step = compile_step(deployment, "decode")
    assert faults(step, make_plan(deployment), layers=3) == []
    assert step.collectives == {"all-reduce": 3 * 2 + 1, "all-gather": 3 + 1, "reduce-scatter": 3}


@pytest.mark.h100
@pytest.mark.usefixtures("_compiler")
def test_the_tower_takes_the_largest_image_within_the_plan(record_property):
    deployment = deploy(m3("m3"), 8, "h200")
    step = compile_step(deployment, "encode")
    record_property("compiled", repr(step))
    assert faults(step, make_plan(deployment), layers=60) == []
    assert (step.tokens, step.kernel_launches) == (3584**2 // 28**2, 32)


@pytest.mark.h100
@pytest.mark.usefixtures("_compiler")
def test_an_rtx_4090_takes_the_xla_path(command, tmp_path):
    config = tiny.make_config("head128", hidden_size=512, intermediate_size=256, max_position_embeddings=8192)
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    code, out, _ = command(
        "plan",
        path,
        "--gpu",
        "rtx4090",
        "--compile",
        "--json",
        "--kv-cache-dtype",
        "fp8",
        "--max-num-seqs",
        8,
        "--max-num-batched-tokens",
        128,
    )
    assert code == 0
    found = json.loads(out)
    assert [step["step"] for step in found["compiled"]] == ["prefill", "decode"]
    for step in found["compiled"]:
        assert step["kernel_launches"] == 0
        assert step["in_place_bytes"] == found["kv_bytes_per_device"] + found["state_bytes_per_device"]


@pytest.mark.parametrize("name", ["hybrid", "m3-mxfp8"])
def test_the_steps_lower_for_rocm_with_an_e4m3fnuz_cache(name, monkeypatch):
    monkeypatch.setattr(dispatch, "_target", lambda: types.SimpleNamespace(device_kind="AMD Instinct MI300X"))
    jax.clear_caches()
    deployment = deploy(tiny.MODELS[name], 1, "mi300x", kv_cache_dtype="fp8", max_model_len=256)
    programs = Programs(deployment.describe(make_mesh(deployment.config, 1)), deployment.capacity)
    for bucket in (Bucket(32, 2, decode=False), Bucket(2, 2, decode=True)):
        inputs = programs.state.caches, programs.state.page_table, programs.state.latest, *pack([], bucket, {})
        traced = programs.forward.trace(programs.weights, *inputs, decode=bucket.decode)
        text = traced.lower(lowering_platforms=("rocm",)).as_text()
        assert "f8E4M3FNUZ" in text
        assert not re.search("mosaic|callback", text)
    jax.clear_caches()


def copies_found():
    everywhere = jax.NamedSharding(jax.sharding.Mesh(h100.devices(), "gpu"), jax.P())
    array = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16, sharding=everywhere)

    def update(held, x):
        """At a row that is not known in advance, as in the engine. XLA turns a constant one into a pass over it all."""
        return held.at[x[0].argmax()].set(x[1])

    functions = {
        "product": lambda held, x: (x @ held, None),
        "update": lambda held, x: (None, update(held, x)),
        "upcast": lambda held, x: (held.astype(jnp.float32), None),
        "transposed after an update": lambda held, x: (jax.lax.optimization_barrier(update(held, x)).T, None),
    }
    programs = {name: h100.build(jax.jit(f, donate_argnums=0), array, array) for name, f in functions.items()}
    programs["not donated"] = h100.build(jax.jit(functions["update"]), array, array)
    return [name for name, report in programs.items() if hlo.copies(report.compiled.as_text(), ("held",))]


@pytest.mark.h100
def test_copies_are_told_from_reads_and_updates():
    assert h100.isolated(copies_found) == ["upcast", "transposed after an update", "not donated"]


@pytest.mark.h100
@pytest.mark.usefixtures("_compiler")
@pytest.mark.parametrize(
    ("config", "draft"),
    [
        (m3("m3-nvfp4", schedule=[1]), dspark(layers=[0, 0], depth=1)),
        *exhaustive((M2, M2_EAGLE3), (m3("m3-nvfp4", schedule=[1] * 60), dspark())),
        *exhaustive((M1 | {"num_hidden_layers": 8, "attn_type_list": M1["attn_type_list"][:8]}, {"method": "ngram"})),
    ],
    ids=["M3.1", "M2 at full depth", "M3.1 at full depth", "M1"],
)
def test_verifying_and_drafting_never_wait_for_the_host(config, draft, record_property):
    deployment = deploy(config, 8, draft=draft, max_model_len=131072)
    record_property("compiled", repr(step := compile_step(deployment, "decode")))
    assert step.tokens == step.rows * (1 + deployment.proposer.length)
    assert (step.model.host_waits, step.sampler.host_waits, step.speculation.host_waits) == (0, 0, 0)
    assert not step.copies
    assert step.total_bytes <= make_plan(deployment).total_bytes_per_device
