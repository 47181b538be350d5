"""Every kernel compiles for an H100 at the released sizes and at their shards.

Run as a module with `OP [PART OF A CASE'S NAME]` it prints what they use, and with no argument a table of them all.
"""

import dataclasses
import functools
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from benchmarks.gpu_check.cases import OPS, cases
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.planning import hlo
from minimax_jax.planning.gpus import GPUS
from tests import h100

PEAK_FLOPS = 989e12
WARP_SPECIALISED = ("attention_prefill", "attention_encoder", "gated_matmul", "grouped_matmul")
SIZED_BY_THE_GPU = {"attention": "decode: batch 32", "sparse": "select decode", "matmul": "M3 experts, 64 tokens"}


def compile_cases(op, part=""):
    gpu = jax.NamedSharding(jax.sharding.Mesh(np.array(h100.devices()), ("gpu",)), jax.P())
    found = {}
    for case in cases(op, "released") + cases(op, "shards"):
        if part not in case.name:
            continue
        shapes = jax.tree.map(lambda x: x.update(sharding=gpu), jax.eval_shape(case.arguments))
        jitted = jax.jit(functools.partial(case.function, kernels="pallas"), donate_argnums=case.in_place)
        report = h100.build(jitted, *shapes)
        memory = report.compiled.memory_analysis()
        found[case.name] = {
            "kernels": [dataclasses.asdict(kernel) for kernel in report.kernels],
            "arguments": memory.argument_size_in_bytes,
            "updated": 0 if case.in_place is None else bytes_per_device(shapes[case.in_place]),
            "launches": hlo.kernel_launches(report.compiled.as_text()),
            "aliased": memory.alias_size_in_bytes,
            "temporaries": memory.temp_size_in_bytes,
        }
    return found


@pytest.mark.h100
@pytest.mark.parametrize("op", OPS)
def test_every_size_compiles_with_wgmma_and_no_spill(op, record_property):
    found = h100.isolated(compile_cases, op)
    record_property("rows", "\n".join(rows(op, found)))
    for case in cases(op, "released") + cases(op, "shards"):
        result = found[case.name]
        kernels = [h100.Kernel(**kernel) for kernel in result["kernels"]]
        assert result["launches"], case.name
        assert result["aliased"] == result["updated"], case.name
        assert not any(kernel.spilled_bytes or kernel.serialised for kernel in kernels), (case.name, kernels)
        for kernel in kernels:
            assert_registers_can_be_traded(kernel)
        # A kernel is listed under the first case that needs it.
        if case.flops and len(kernels) == result["launches"]:
            assert any(kernel.wgmma for kernel in kernels), (case.name, kernels)
    built = [kernel for result in found.values() for kernel in result["kernels"]]
    assert any(kernel["wgmma"] for kernel in built) or (built and op in ("rope", "router"))


def assert_registers_can_be_traded(kernel):
    """One warpgroup gives registers up, and the others take them. A GPU waits for ever for any that the block lacks."""
    assert bool(kernel.traded_registers) == (kernel.name in WARP_SPECIALISED), kernel
    if kernel.traded_registers:
        fewer, more = kernel.traded_registers["dec"], kernel.traded_registers["inc"]
        assert (kernel.warpgroups, kernel.registers) == (3, 168), kernel
        assert fewer <= kernel.registers <= more, kernel
        assert fewer + 2 * more <= 3 * kernel.registers, kernel


def grids_on(gpu):
    from jax.experimental.pallas import mosaic_gpu

    mesh = jax.sharding.Mesh(np.array(h100.devices(gpu=gpu)), ("gpu",))
    with (
        mock.patch.object(mosaic_gpu, "kernel", wraps=mosaic_gpu.kernel) as spy,
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        for op, name in SIZED_BY_THE_GPU.items():
            case = next(case for case in cases(op, "shards") if name in case.name)
            jax.eval_shape(functools.partial(case.function, kernels="pallas"), *jax.eval_shape(case.arguments))
    return {call.kwargs.get("kernel_name") or call.args[0].__name__: call.kwargs["grid"] for call in spy.call_args_list}


@pytest.mark.h100
def test_grids_follow_the_sms_of_the_gpu():
    grids = h100.isolated(grids_on, "h20")
    assert (grids["grouped_matmul"], grids["_attention_splits"], grids["sparse_scores"]) == ([78], [2 * 78], [78])


def test_a_missing_compiler_skips_unless_it_is_required(monkeypatch):
    monkeypatch.setattr(h100.toolchain, "find_ptxas", lambda: None)
    for required, outcome in [("0", pytest.skip.Exception), ("1", pytest.fail.Exception)]:
        monkeypatch.setenv(h100.REQUIRE, required)
        with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="for an H100 needs") as raised:
            h100.isolated(compile_cases)
        assert raised.type is outcome


def rows(op, found):
    for case in cases(op, "released"):
        kernels = "; ".join(
            f"`{each['name']}` {each['registers']}, {each['shared_bytes'] / 1024:.0f}"
            for each in found[case.name]["kernels"]
        )
        floor = max(case.bytes / GPUS["h100"].bandwidth, case.flops / PEAK_FLOPS / (2 if case.fp8 else 1))
        yield f"| {case.name} | {kernels or 'as above'} | {case.bytes / 1e6:,.0f} | {1000 * floor:.3f} |"


def print_table():
    print("| Case | Kernels: registers, KiB of shared memory | MB moved | Floor, ms |\n|---|---|--:|--:|")
    for op in OPS:
        print(*rows(op, h100.isolated(compile_cases, op)), sep="\n")


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(print_table())
    for name, result in h100.isolated(compile_cases, *sys.argv[1:]).items():
        print(name, *result.pop("kernels"), result, sep="\n  ")
