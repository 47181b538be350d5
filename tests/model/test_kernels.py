"""The model on the Pallas kernels: interpreted here, and compiled for H100s that are not."""

import re

import jax
import numpy as np
import pytest

import minimax_jax
from convert.dialects import parse_config
from convert.tensors import expected_tensors
from minimax_jax.cache import bytes_per_device
from minimax_jax.engine.buckets import Bucket
from minimax_jax.engine.packing import pack
from minimax_jax.engine.programs import Programs
from minimax_jax.engine.sizing import Limits, fit
from minimax_jax.loading import LoadOptions, describe_model
from minimax_jax.sharding import make_mesh
from tests import h100, tiny
from tests.interpreter import needs_pallas, race_free
from tests.shared import shared
from tests.support import relative_errors, small_llm


@needs_pallas
@pytest.mark.parametrize(("source", "devices"), [("tiny", 2), ("text01-head128", 1)])
def test_prefill_and_decode_run_through_the_interpreted_kernels(checkpoint, source, devices, record_property):
    if source == "tiny":
        folder, (tokens, expected) = checkpoint("head128"), tiny.reference("head128")
    else:
        folder = shared(f"samples/{source}")
        with np.load(folder / "expected.npz") as values:
            tokens, expected = values["tokens"], values["logits"]
    llm = small_llm(
        folder, dtype="bfloat16", kernels="pallas", tensor_parallel_size=devices, max_num_batched_tokens=200
    )
    for path, count, chunk_size in [("prefill", len(tokens), None), ("decode", 16, 1)]:
        with race_free():
            error = np.median(relative_errors(llm.logits(tokens[:count], chunk_size), expected[:count]))
        record_property(f"median error, {path}", float(error))
        assert error < 0.03


def test_kernels_that_cannot_take_the_model_are_refused(checkpoint):
    with pytest.raises(minimax_jax.InputError, match="kernels='pallas' cannot run"):
        minimax_jax.load(checkpoint("hybrid"), kernels="pallas")


M3 = {
    "vocab_size": 200064,
    "hidden_size": 6144,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "rotary_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "intermediate_size": 3072,
    "shared_intermediate_size": 3072,
    "dense_intermediate_size": 12288,
    "sparse_attention_config": {"sparse_index_dim": 128, "sparse_block_size": 128, "sparse_topk_blocks": 16},
}


def compile_step(raw_config, kv_cache_dtype, tokens, rows, decode):
    """The engine's own step, with its cache sized as `LLM` would size it on sixteen H100s."""
    config = parse_config(raw_config)
    mesh = make_mesh(config, devices=h100.devices("1x2x8"))
    model = describe_model(config, expected_tensors(config), mesh, LoadOptions(kernels="pallas"))
    limits = Limits(
        kv_cache_dtype=kv_cache_dtype,
        max_model_len=131072,
        max_num_seqs=64,
        max_num_batched_tokens=2048,
        gpu_memory_utilization=0.9,
        kv_cache_memory_bytes=None,
    )
    programs = Programs(model, fit(model, limits, int(0.9 * h100.MEMORY_BYTES)))
    inputs = pack([], Bucket(tokens, rows, decode), table_width=1024)
    report = h100.build(programs.step, programs.weights, programs.state, inputs, decode=decode)
    memory, text = report.compiled.memory_analysis(), report.compiled.as_text()
    return {
        "devices": mesh.size,
        "all weights": sum(weight.size * weight.dtype.itemsize for weight in jax.tree.leaves(model)),
        "weights": bytes_per_device(model),
        "state": bytes_per_device(programs.state),
        "arguments": memory.argument_size_in_bytes,
        "aliased": memory.alias_size_in_bytes,
        "temporaries": memory.temp_size_in_bytes,
        "spilled": [kernel.spilled_bytes for kernel in report.kernels],
        "launches": len(re.findall(r'custom_call_target="mosaic_gpu', text)),
        "collectives": len(
            re.findall(r" (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(", text)
        ),
    }


@pytest.mark.h100
@pytest.mark.parametrize(("tokens", "rows", "decode", "layers"), [(64, 64, True, 80), (2048, 64, False, 8)])
def test_m1_compiles_for_sixteen_h100s(tokens, rows, decode, layers, record_property):
    config = tiny.M1 | {"num_hidden_layers": layers, "attn_type_list": tiny.M1["attn_type_list"][:layers]}
    found = h100.isolated(compile_step, config, "auto", tokens, rows, decode)
    record_property("compiled", found)
    assert found["devices"] == 16
    assert found["weights"] < 1.01 * found["all weights"] / 16
    assert found["arguments"] == pytest.approx(found["weights"] + found["state"], rel=0.001)
    assert found["arguments"] + found["temporaries"] < 0.9 * h100.MEMORY_BYTES
    assert found["aliased"] >= found["state"]
    assert found["temporaries"] < 2**30
    assert found["launches"] >= layers * 7 // 8
    assert set(found["spilled"]) == {0}
    # Three in a lightning layer, two in a softmax layer, and one each for the embedding and the logits.
    assert found["collectives"] == layers // 8 * (7 * 3 + 2) + 2


@pytest.mark.h100
def test_m3_layers_compile_for_h100s_without_widening_a_cache_or_a_stack_of_experts(record_property):
    found = h100.isolated(compile_step, tiny.make_config("m3-nvfp4", **M3), "fp8", 64, 64, True)
    record_property("compiled", found)
    assert found["aliased"] >= found["state"] > 4 * 2**30
    assert found["temporaries"] < 2**29
    assert found["collectives"] == 2 * 2 + 2
