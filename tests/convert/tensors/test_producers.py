"""Each packing against the library that writes it: the library packs a matrix, and we read it back."""

import importlib

import ml_dtypes
import numpy as np
import pytest

from convert.config.dialects import parse_config
from convert.tensors.dequantizing import DequantizedWeights
from convert.tensors.weights import Overlay
from tests import tiny
from tests.tiny_builds import E2M1, FLOAT4, FLOAT8, GPTQ, INT4, NVFP4, QUARK, compressed, gptq, integers

pytestmark = pytest.mark.live

SHAPE = ROWS, COLUMNS = 64, 128


@pytest.fixture
def torch():
    return importlib.import_module("torch")


def ours(settings, tensors):
    def as_numpy(tensor):
        dtype = np.dtype(getattr(ml_dtypes, name := str(tensor.dtype).removeprefix("torch."), name))
        bits = tensor.detach().contiguous().reshape(-1).view(importlib.import_module("torch").uint8)
        return bits.numpy().view(dtype).reshape(tensor.shape or (1,))

    config = parse_config(tiny.make_config("m2", quantization_config=settings))
    stored = Overlay({f"q_proj.{name}": as_numpy(tensor) for name, tensor in tensors.items()})
    return DequantizedWeights(stored, config).unrounded("q_proj.weight", (slice(0, ROWS), slice(0, COLUMNS)))


def on_a_grid(torch, **options):
    """A layer whose values the given scales and zeros hold exactly. The older way to store zeros cannot hold a 0."""
    codes, zeros, scales, g_idx, _ = integers(np.random.RandomState(0), SHAPE, 32, np.float16, **options)
    zeros, layer = np.maximum(zeros, 1), torch.nn.Linear(COLUMNS, ROWS, bias=False)
    layer.weight.data = torch.tensor((codes - zeros[:, g_idx]) * np.float32(scales)[:, g_idx], dtype=torch.float32)
    return layer, torch.tensor(scales).float(), torch.tensor(zeros)


@pytest.mark.parametrize(
    ("format", "weights"),
    [
        ("pack-quantized", INT4),
        ("pack-quantized", INT4 | {"symmetric": False}),
        ("pack-quantized", INT4 | {"strategy": "channel", "group_size": None, "symmetric": False}),
        ("float-quantized", FLOAT8 | {"strategy": "tensor"}),
        ("float-quantized", FLOAT8 | {"strategy": "channel"}),
        ("float-quantized", FLOAT8 | {"strategy": "block", "block_structure": [32, 64]}),
        ("mxfp8-quantized", FLOAT8 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
        ("mxfp4-pack-quantized", FLOAT4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
        ("nvfp4-pack-quantized", FLOAT4 | {"strategy": "tensor_group", "group_size": 16}),
    ],
)
def test_compressed_tensors(torch, format, weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    torch.manual_seed(0)
    shapes = {"tensor": (1,), "channel": (ROWS, 1), "block": (2, 2)}
    shape = shapes.get(weights["strategy"]) or (ROWS, COLUMNS // weights["group_size"])
    # Powers of two, so that the library's own rounding of the result changes nothing.
    state = {"weight": 3 * torch.randn(SHAPE), "weight_scale": 2.0 ** torch.randint(-2, 2, shape)}
    if not weights.get("symmetric", True):
        state["weight_zero_point"] = torch.randint(-8, 8, shape, dtype=torch.int8)
    if format.startswith("nvfp4"):
        state["weight_global_scale"] = torch.tensor([2.0])
    compressor, scheme = BaseCompressor.get_value_from_registry(format), QuantizationScheme(targets=[], weights=weights)
    stored = compressor.compress(state, scheme)
    expected = compressor.decompress(stored, scheme)["weight"].float()
    np.testing.assert_array_equal(ours(compressed(("Linear", weights), format=format), stored), expected)


@pytest.mark.exhaustive
def test_autoawq(torch):
    from awq.modules.linear.gemm import WQLinear_GEMM

    layer, scales, zeros = on_a_grid(torch)
    packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    np.testing.assert_array_equal(
        ours({"quant_method": "awq", "group_size": 32}, packed.state_dict()), layer.weight.data
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("module", "label"), [("qlinear_torch_zp", "gptq"), ("qlinear_torch", "gptq_v2")])
@pytest.mark.parametrize("symmetric", [False, True])
def test_auto_rounds_gptq(torch, module, label, symmetric):
    layer, scales, zeros = on_a_grid(torch, symmetric=symmetric)
    packed = importlib.import_module(f"auto_round_extension.torch.{module}").QuantLinear(4, 32, COLUMNS, ROWS, False)
    packed.device = "cpu"
    packed.pack(layer, scales, zeros, None)
    found = ours(GPTQ | {"checkpoint_format": label, "sym": symmetric}, packed.state_dict())
    np.testing.assert_array_equal(found, layer.weight.data)


@pytest.mark.exhaustive
def test_auto_round_reads_act_order_as_we_do(torch):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    parts, _ = gptq(act_order=True, symmetric=True)(np.random.RandomState(0), SHAPE)
    stored, layer = (
        {name: torch.tensor(part) for name, part in parts.items()},
        QuantLinear(4, 32, COLUMNS, ROWS, False, g_idx=True),
    )
    layer.load_state_dict(stored)
    np.testing.assert_allclose(ours(GPTQ | {"desc_act": True}, stored), layer(torch.eye(COLUMNS)).T, rtol=1e-3)


@pytest.mark.exhaustive
def test_modelopt(torch):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, scale_2 = NVFP4QTensor.quantize(torch.randn(SHAPE, generator=torch.manual_seed(0)), 16)
    expected = packed.dequantize(torch.float32, scale=scales, double_scale=scale_2, block_sizes={-1: 16})
    stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": scale_2}
    np.testing.assert_allclose(ours(NVFP4, stored), expected, rtol=3e-7)


@pytest.mark.exhaustive
def test_quarks_codes(torch):
    from quark.torch.utils.pack import create_pack_method

    values = np.float32(np.random.RandomState(0).choice(E2M1, SHAPE))
    packed = create_pack_method("per_group", "fp4").pack(torch.tensor(values), True)
    scales = torch.full((ROWS, COLUMNS // 32), 128, dtype=torch.uint8)
    np.testing.assert_array_equal(ours(QUARK, {"weight": packed, "weight_scale": scales}), 2 * values)
