"""Models whose weights are the community's builds, against the same weights in float32."""

import jax
import numpy as np
import pytest

import minimax_jax
from convert import convert_checkpoint, export_checkpoint, open_checkpoint
from minimax_jax.config.engine import LoadOptions, SourceOptions
from minimax_jax.loading.prepare import prepare
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.fusing import fused
from pallas_kernels.matmul.quantized import dequantize
from tests import numpy_model
from tests.convert.helpers import read_all
from tests.convert.tensors.test_formats import values
from tests.support import exhaustive, small_llm
from tests.tiny_builds import BUILDS, write_build
from tests.training.helpers import write_adapter

TOKENS = np.random.RandomState(0).randint(0, 256, 48)
USUAL = [("gptq-act-order", 8, 1), ("int4", 8, 2), ("mixed-floats", 8, 1)]


def reference(exact):
    def edit(tensors):
        prefix = "language_model." * any(name.startswith("language_model.") for name in tensors)
        for name, stack in read_all(open_checkpoint(exact)).items():
            for expert, matrix in enumerate(stack if ".experts." in name else [stack]):
                key = name.replace(".experts.", f".experts.{expert}.")
                tensors[prefix + "model." * (name != "lm_head.weight") + key] = np.asarray(matrix)

    return numpy_model.logits(*numpy_model.read(exact, edit), TOKENS)


@pytest.mark.parametrize(
    ("name", "devices", "expert_ways"),
    [*USUAL, *exhaustive(*((name, *mesh) for name in BUILDS for mesh in [(1, 1), (2, 2), (4, 1)]))],
)
def test_logits_on_meshes_that_cut_groups(name, devices, expert_ways, tmp_path):
    """The tokens pass M3's block budget, so its plain indexer matters, and its clamp bites."""
    build, exact = write_build(tmp_path, name)
    llm = small_llm(build, tensor_parallel_size=devices, expert_parallel_size=expert_ways)
    np.testing.assert_allclose(llm.logits(TOKENS), reference(exact), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["awq", "int4", "modelopt", "quark"])
def test_weights_take_what_they_take_on_disk(name, tmp_path):
    build = write_build(tmp_path, name)[0]
    model = minimax_jax.load(build, tensor_parallel_size=1)
    assert bytes_per_device(model) < 1.05 * sum(spec.nbytes for spec in open_checkpoint(build).tensors.values())


def test_quantized_heads_are_joined_apart_from_a_plain_indexer(tmp_path):
    attention = fused(minimax_jax.load(write_build(tmp_path, "int4")[0], tensor_parallel_size=1)).layers[1].self_attn
    assert [bool(getattr(attention, name).quantized) for name in attention.projections] == [True, False]


def test_float16_parts_that_pass_its_range_are_summed_over_devices(tmp_path):
    def enlarge(tensors):
        for name in (name for name in tensors if name.startswith("model.layers.1.") and "w2.weight_scale_2" in name):
            tensors[name] = np.float32(tensors[name] * 1e4 * 20)

    build = write_build(tmp_path, "modelopt", edit=enlarge)[0]
    narrow, wide = (
        jax.jit(lambda model: model(TOKENS[None]))(minimax_jax.load(build, dtype=dtype, tensor_parallel_size=2))
        for dtype in ("float16", "float32")
    )
    assert np.isfinite(narrow).all()
    assert np.median(np.abs(narrow - wide)) < 0.01


@pytest.mark.parametrize("name", ["gptq-act-order", "modelopt"])
def test_an_adapter_is_merged_into_the_exact_values_and_the_settings_go(name, tmp_path):
    build, exact = write_build(tmp_path, name)
    ours, expected = (
        export_checkpoint(write_adapter(base, base.with_suffix(".lora"))[0], base.with_suffix(".merged"))
        for base in (build, exact)
    )
    assert open_checkpoint(ours).config.quantization is None
    found, expected = values(ours), values(expected)
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=2**-8, atol=1e-7, err_msg=key)


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "quark"])
def test_random_weights_keep_activations_near_one(name, tmp_path):
    model = minimax_jax.load(write_build(tmp_path, name)[0], load_format="dummy", tensor_parallel_size=1)
    matrix = np.asarray(dequantize(model.layers[1].block_sparse_moe.experts.w2.matrix, "float32"))
    assert 0.6 < matrix.std() * matrix.shape[-1] ** 0.5 < 1.6
    assert abs(matrix.mean()) < 0.05 * matrix.std()


def test_vllms_name_for_the_method_is_checked(tmp_path):
    build = write_build(tmp_path, "awq")[0]
    assert prepare(build, LoadOptions(), files=SourceOptions(quantization="awq_marlin")).source.config.quantization
    with pytest.raises(minimax_jax.InputError, match="quantization is gptq, but the checkpoint was quantized by awq"):
        minimax_jax.LLM(build, quantization="gptq")


@pytest.mark.live
@pytest.mark.parametrize("name", BUILDS)
def test_the_outside_reference_reads_each_build_by_itself(name, tmp_path):
    from minimax_jax.verify.transformers_model import logits

    build, exact = write_build(tmp_path, name)
    source = convert_checkpoint(build, tmp_path / "orbax") if name in ("awq", "quark") else build
    np.testing.assert_allclose(logits(source, TOKENS), reference(exact), atol=1e-4, rtol=0)
