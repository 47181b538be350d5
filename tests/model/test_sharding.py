import jax
import numpy as np
import pytest

import minimax_jax
from convert import convert_checkpoint, open_checkpoint
from convert.hf.weights import HuggingFaceWeights
from convert.orbax.reading import OrbaxWeights
from minimax_jax import InputError
from minimax_jax.model.sharding import make_mesh, ways
from minimax_jax.model.weights import named_weights
from tests import numpy_model, tiny
from tests.support import exhaustive, small_llm


@pytest.mark.parametrize(
    ("name", "devices", "expert_ways"),
    [
        ("hybrid", 8, 2),
        *exhaustive(("hybrid", 4, 4), ("dense", 4, 1)),
        ("m2", 8, 8),
        # These cut the width of 384, and the heads, inside FP8 blocks that all have different scales.
        ("m2-fp8", 8, 4),
        *exhaustive(("m2-fp8", 2, 1)),
        # A shared expert, an indexer with fewer heads than devices, and cut MXFP8 and NVFP4 blocks.
        ("m3-nvfp4", 8, 2),
        *exhaustive(("m3", 4, 4)),
    ],
)
def test_every_mesh_gives_the_reference_logits(checkpoint, name, devices, expert_ways):
    tokens, expected = tiny.reference(name)
    llm = small_llm(checkpoint(name), tensor_parallel_size=devices, expert_parallel_size=expert_ways)
    for chunk_size in (50, 1):
        np.testing.assert_allclose(llm.logits(tokens, chunk_size), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["hybrid", "m2"])
def test_norms_span_all_heads_when_one_head_is_ten_times_larger(tmp_path, name):
    def enlarge(tensors):
        for projection in ("q_proj", "k_proj", "qkv_proj"):
            if (weight := tensors.get(f"model.layers.0.self_attn.{projection}.weight")) is not None:
                weight[: 48 if projection == "qkv_proj" else 16] *= 10

    folder, tokens = tiny.write_checkpoint(tmp_path, name, edit=enlarge), np.arange(50)
    expected = numpy_model.logits(*numpy_model.read(folder, enlarge), tokens)
    for devices in (1, 2, 4):
        np.testing.assert_allclose(
            small_llm(folder, tensor_parallel_size=devices).logits(tokens), expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("reader", [HuggingFaceWeights, OrbaxWeights])
def test_each_device_reads_and_holds_only_its_slice(checkpoint, reader, tmp_path, monkeypatch):
    folder = (
        checkpoint("m2") if reader is HuggingFaceWeights else convert_checkpoint(checkpoint("m2"), tmp_path / "orbax")
    )
    reads, read = {}, reader.read

    def spy(self, name, index):
        box = read(self, name, index)
        reads.setdefault(name, []).append(box.shape)
        return box

    monkeypatch.setattr(reader, "read", spy)
    weights = named_weights(minimax_jax.load(folder, tensor_parallel_size=8, expert_parallel_size=4))
    for name, shape, distinct in [
        ("lm_head.weight", (36, 64), 8),
        ("layers.0.self_attn.q_proj.weight", (16, 64), 8),
        ("layers.0.self_attn.k_proj.weight", (16, 64), 2),
        ("layers.0.block_sparse_moe.experts.w2.weight", (2, 64, 24), 8),
    ]:
        assert reads[name] == [shape] * distinct
        assert [shard.data.shape for shard in weights[name].get_value().addressable_shards] == [shape] * 8


def test_the_default_mesh_is_the_largest_that_divides(tmp_path):
    config = open_checkpoint(tiny.write_checkpoint(tmp_path, "hybrid", num_attention_heads=6)).config
    mesh = make_mesh(config)
    assert (mesh.size, ways(mesh, "experts"), ways(mesh, "kv_heads")) == (6, 2, 2)
    assert make_mesh(config, devices=jax.devices()[:5]).size == 2


@pytest.mark.parametrize(
    ("devices", "expert_ways", "message"),
    [
        (3, None, "8 attention heads do not split 3 ways.*can be 1, 2, 4, 8"),
        (16, None, "sees only 8 cpu"),
        (2, 4, "2 devices do not form 4 equal parts"),
        (8, 8, "4 experts do not split 8 ways"),
        (None, 3, "leave expert_parallel_size out"),
        (0, None, "tensor_parallel_size must be an integer of at least 1"),
    ],
)
def test_a_mesh_that_does_not_divide_is_refused(checkpoint, devices, expert_ways, message):
    with pytest.raises(InputError, match=message):
        minimax_jax.load(checkpoint("hybrid"), tensor_parallel_size=devices, expert_parallel_size=expert_ways)
