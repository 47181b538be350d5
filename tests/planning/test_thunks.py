"""What a decode step launches on eight GPUs, counted in XLA's dump."""

import dataclasses

import pytest

from minimax_jax.planning.compiling import compile_and_count, programs_for
from minimax_jax.planning.thunks import ThunkCounts, count_thunks
from tests import h100
from tests.planning.released import M1, M2, deploy, m3

CONFIGS = {
    "M2": lambda depth: M2 | {"num_hidden_layers": depth, "attn_type_list": [1] * depth},
    "M1": lambda depth: M1 | {"num_hidden_layers": depth + 1, "attn_type_list": [0] * depth + [1]},
    "M3": lambda depth: m3(schedule=[1] * depth),
}


def count(name, gpu, depths, with_sampler=False):
    """Of the largest decode step, and where depths are compared, of the smallest too."""
    found = []
    for depth in depths:
        with programs_for(deploy(CONFIGS[name](depth), 8, gpu, max_model_len=131072)) as programs:
            decode = [bucket for bucket in programs.buckets if bucket.decode]
            lowered = [programs.lower_forward(bucket) for bucket in [decode[-1], decode[0]][: len(depths)]]
            lowered += programs.lower_sampler(decode[-1].rows) if with_sampler else []
        found.append([dataclasses.astuple(compile_and_count(each)[1]) for each in lowered])
    return found


@pytest.mark.h100
@pytest.mark.parametrize(("name", "most"), [("M2", [18, 18]), ("M1", [16, 17]), ("M3", [24, 24])])
def test_a_layer_on_h100s_has_few_launches_and_no_nccl_call(name, most, record_property):
    """For 64 rows and for 8. With 8, M1's two busy experts are split to fill the GPU, which costs a launch."""
    shallow, deep = ([ThunkCounts(*each) for each in steps] for steps in h100.isolated(count, name, "h100", [2, 3]))
    record_property("counts", repr((shallow, deep)))
    for few, many, limit in zip(shallow, deep, most, strict=True):
        assert 10 < many.launches - few.launches <= limit
        assert (many.nccl_calls, many.cuda_graphs, many.host_waits) == (few.nccl_calls, 1, 0)


@pytest.mark.h100
@pytest.mark.parametrize(("name", "gpu"), [("M2", "h100"), ("M1", "a100"), ("M3", "b200")])
def test_neither_the_model_nor_the_sampler_waits_for_the_host(name, gpu):
    (programs,) = h100.isolated(count, name, gpu, [1], gpu == "h100")
    assert [ThunkCounts(*each).host_waits for each in programs] == [0] * (6 if gpu == "h100" else 1)


def test_loops_wait_for_the_host_only_outside_a_graph():
    listing = """\
000: kCommandBuffer [source]
    001: kCustomKernel [source] kernel=a
    002: kAsyncStart [prev=001]
        003: kCollectiveKernel [source | sink] kernel=sum
    004: kWhile [prev=001]
condition:
        005: kCustomKernel [source | sink] kernel=b
006: kAllReduce [prev=000]
007: kConditional [prev=006]
    000: kCommandBuffer [source | sink]
        008: kCopy [source | sink]
009: kWhile [prev=007]
"""
    assert count_thunks(listing) == ThunkCounts(launches=5, nccl_calls=1, cuda_graphs=2, host_waits=2)
    with pytest.raises(ValueError, match="no list of thunks"):
        count_thunks("HloModule step")
