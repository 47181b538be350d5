"""The lightning kernels compile for an H100 at the released sizes. Run this module to print what they use."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

from pallas_kernels.lightning import lightning_decode, lightning_prefill, select_kernels
from tests import h100

TOKENS, SEQUENCES, POOL_ROWS, DIM = 8192, 64, 256, 128
# All 64 heads on one GPU, and a GPU's share of them among 8 and among 16.
SIZES = [("1x1x1", "bfloat16"), ("1x1x8", "bfloat16"), ("1x2x8", "float16")]


def compile_both(topology, dtype):
    devices = h100.devices(topology)
    mesh = jax.sharding.Mesh(np.array(devices), ("heads",))
    kernels = select_kernels("pallas", head_dim=DIM, dtype=dtype, device=devices[0])
    by_head, results = jax.P(None, "heads"), {}

    def array(dtype, spec, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    for op, tokens, columns in [(lightning_prefill, TOKENS, 4), (lightning_decode, SEQUENCES, 2)]:
        inputs = (
            *[array(dtype, by_head, tokens, 64, DIM)] * 3,
            array("float32", jax.P("heads"), 64),
            array("float32", by_head, POOL_ROWS, 64, DIM, DIM),
            *[array("int32", jax.P(), SEQUENCES)] * columns,
        )
        specs = {"in_specs": tuple(x.sharding.spec for x in inputs), "out_specs": by_head}
        sharded = jax.shard_map(functools.partial(op, kernels=kernels), mesh=mesh, check_vma=False, **specs)
        report = h100.build(jax.jit(sharded, donate_argnums=4), *inputs)
        memory = report.compiled.memory_analysis()
        results[op.__name__] = {
            "kernels": [dataclasses.asdict(kernel) for kernel in report.kernels],
            "pool_bytes": POOL_ROWS * 64 // len(devices) * DIM * DIM * 4,
            "aliased_bytes": memory.alias_size_in_bytes,
            "temporary_bytes": memory.temp_size_in_bytes,
        }
    return results


def copies_in_two_layers():
    everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(h100.devices()), ("heads",)), jax.P())
    array = functools.partial(jax.ShapeDtypeStruct, sharding=everywhere)

    def layers(x, slopes, pool, *table):
        for _ in range(2):
            out, pool = lightning_prefill(x, x, x, slopes, pool, *table, kernels="pallas")
            x = out.astype(x.dtype)
        return x, pool

    inputs = array((256, 8, DIM), "bfloat16"), array((8,), "float32"), array((4, 8, DIM, DIM), "float32")
    report = h100.build(jax.jit(layers, donate_argnums=2), *inputs, *[array((4,), "int32")] * 4)
    return re.findall(r"= (f32\S+) copy\(", report.compiled.as_text())


@pytest.mark.h100
@pytest.mark.parametrize(("topology", "dtype"), SIZES)
def test_kernels_compile_without_spills_and_update_the_pool_in_place(topology, dtype):
    ops = h100.isolated(compile_both, topology, dtype).values()
    kernels = {kernel["name"]: h100.Kernel(**kernel) for op in ops for kernel in op["kernels"]}

    assert set(kernels) == {"lightning_states", "lightning_clear", "lightning_outputs", "lightning_decode"}
    assert {name for name, kernel in kernels.items() if kernel.wgmma} == {"lightning_states", "lightning_outputs"}
    for kernel in kernels.values():
        assert not kernel.spilled_bytes, kernel
        assert not kernel.serialised, kernel
        assert 2 * (kernel.shared_bytes + h100.SHARED_BYTES_RESERVED_PER_BLOCK) <= h100.SHARED_BYTES_PER_SM, kernel
    for op in ops:
        assert op["aliased_bytes"] == op["pool_bytes"]
        assert op["temporary_bytes"] < op["pool_bytes"] / 2


@pytest.mark.h100
def test_layers_share_no_buffer_that_must_then_be_copied():
    assert h100.isolated(copies_in_two_layers) == []


def test_a_missing_compiler_skips_unless_it_is_required(monkeypatch):
    monkeypatch.setattr(h100, "_ptxas", lambda: None)
    for required, outcome in [("0", pytest.skip.Exception), ("1", pytest.fail.Exception)]:
        monkeypatch.setenv(h100.REQUIRE, required)
        with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="for an H100 needs") as raised:
            h100.isolated(compile_both)
        assert raised.type is outcome


if __name__ == "__main__":
    for size in SIZES:
        for name, op in compile_both(*size).items():
            print(*size, name, f"{op['temporary_bytes'] / 2**20:.1f} MiB temporary", *op["kernels"], sep="\n  ")
