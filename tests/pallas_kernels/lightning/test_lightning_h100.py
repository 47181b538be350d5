"""How the lightning kernels occupy an H100, by their launches and by what the compiler gave each block."""

import dataclasses
import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from minimax_jax.planning.gpus import GPUS
from pallas_kernels.lightning import lightning_decode, lightning_prefill
from pallas_kernels.lightning.segments import Sequences, split
from pallas_kernels.lightning.tiles import TILES
from tests import h100

TOKENS, SEQUENCES, DIM = 8192, 64, 128
STATE_BYTES = 4 * DIM * DIM
GPU = GPUS["h100"]


def build(function, tokens, heads, columns, sequences):
    gpu = jax.NamedSharding(jax.sharding.Mesh(np.array(h100.devices()), ("gpu",)), jax.P())
    array = functools.partial(jax.ShapeDtypeStruct, sharding=gpu)
    qkv, table = [array((tokens, heads, DIM), "bfloat16")] * 3, [array((sequences,), "int32")] * columns
    slopes, pool = array((heads,), "float32"), array((SEQUENCES, heads, DIM, DIM), "float32")
    jitted = jax.jit(functools.partial(function, kernels="pallas"), donate_argnums=4)
    return h100.build(jitted, *qkv, slopes, pool, *table)


def launches(op, tokens, heads):
    """Each kernel's grid and resources, and what else XLA runs and allocates."""
    from jax.experimental.pallas import mosaic_gpu

    function, table = (lightning_prefill, (4, SEQUENCES)) if op == "prefill" else (lightning_decode, (2, tokens))
    with mock.patch.object(mosaic_gpu, "kernel", wraps=mosaic_gpu.kernel) as spy:
        report = build(function, tokens, heads, *table)
    grids = {
        call.kwargs.get("kernel_name") or call.args[0].__name__.lstrip("_"): call.kwargs["grid"]
        for call in spy.call_args_list
    }
    return {kernel.name: dataclasses.asdict(kernel) | {"grid": grids[kernel.name]} for kernel in report.kernels} | {
        "fusions": report.compiled.as_text().count(" fusion("),
        "temporaries": report.compiled.memory_analysis().temp_size_in_bytes,
    }


def blocks_per_sm(kernel):
    """A block is 128 threads, whose registers are handed out eight at a time."""
    by_registers = 2**16 // (128 * 8 * math.ceil(kernel["registers"] / 8))
    by_memory = h100.SHARED_BYTES_PER_SM // (kernel["shared_bytes"] + h100.SHARED_BYTES_RESERVED_PER_BLOCK)
    return min(by_registers, by_memory)


def busy_segments(tokens, heads):
    """The full segments and the tails that one sequence of all the tokens is cut into."""
    one = Sequences(*jnp.array([[0], [tokens], [0], [0]]))
    return [int((segments.lengths > 0).sum()) for segments in split(one, tokens, TILES.segment(tokens, heads))]


@pytest.mark.h100
def test_eight_heads_of_one_sequence_fill_the_gpu_in_one_wave():
    found, (full, tails) = h100.isolated(launches, "prefill", TOKENS, 8), busy_segments(TOKENS, 8)
    # The tail builds no state, so one segment's share of the SMs rests during that kernel.
    for name, segments, share in [("lightning_states", full, 0.8), ("lightning_outputs", full + tails, 0.95)]:
        lanes, *rest = found[name]["grid"]
        assert segments <= lanes
        assert segments * math.prod(rest) >= share * GPU.multiprocessors
        assert lanes * math.prod(rest) <= blocks_per_sm(found[name]) * GPU.multiprocessors
    # Each full segment's own state, and the two that it joins. The other sequences add nothing.
    assert found["temporaries"] < 3 * full * 8 * STATE_BYTES


@pytest.mark.parametrize("heads", [4, 8, 16, 32, 64])
@pytest.mark.parametrize("blocks", [1, 2])
def test_a_sequence_is_cut_no_more_than_fills_the_gpu(heads, blocks, monkeypatch):
    monkeypatch.setattr(TILES, "blocks_per_sm", blocks)
    busy = sum(busy_segments(4 * TOKENS, heads)) * heads * TILES.parts
    assert 0.95 <= busy / (blocks * GPU.multiprocessors) <= 1


@pytest.mark.h100
def test_decode_is_one_launch_that_fills_the_gpu_from_one_row():
    found = h100.isolated(launches, "decode", 1, 64)
    assert found.pop("temporaries") < 1024  # Each block's sum of squares, which this op does not hand on.
    assert (found.pop("fusions"), list(found)) == (0, ["lightning_decode"])
    blocks, resident = math.prod(found["lightning_decode"]["grid"]), blocks_per_sm(found["lightning_decode"])
    assert 0.95 * GPU.multiprocessors <= blocks <= resident * GPU.multiprocessors
    # With more rows, the tiles that fit at once must outlast memory's latency, of under a microsecond, several times.
    assert resident * GPU.multiprocessors * (64 * STATE_BYTES / blocks) > 4e-6 * GPU.bandwidth


def copies_in_two_layers():
    def layers(x, k, v, slopes, pool, *table, kernels):
        for _ in range(2):
            out, pool = lightning_prefill(x, k, v, slopes, pool, *table, kernels=kernels)
            x = out.astype(x.dtype)
        return x, pool

    return re.findall(r"= (f32\S+) copy\(", build(layers, 256, 8, 4, 4).compiled.as_text())


@pytest.mark.h100
def test_layers_share_no_buffer_that_must_then_be_copied():
    assert h100.isolated(copies_in_two_layers) == []
