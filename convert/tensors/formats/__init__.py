"""The ways in which files hold a quantized matrix."""

from convert.tensors.formats.awq import Awq
from convert.tensors.formats.base import Format
from convert.tensors.formats.fp4 import MULTIPLIER, Fp4
from convert.tensors.formats.fp8 import Fp8
from convert.tensors.formats.gptq import Gptq
from convert.tensors.formats.pack_quantized import PackQuantized

FORMATS: dict[str, Format] = {
    "fp8": Fp8("FP8 blocks", "weight", "weight_scale_inv"),
    "mxfp8": Fp8("MXFP8", "weight", "weight_scale_inv", exponents=True),
    "float-quantized": Fp8("FP8", "weight", "weight_scale"),
    "mxfp8-quantized": Fp8("MXFP8", "weight", "weight_scale", exponents=True),
    "nvfp4-pack-quantized": Fp4("NVFP4", "weight_packed", "weight_global_scale"),
    "modelopt-nvfp4": Fp4("NVFP4", "weight", MULTIPLIER),
    "mxfp4-pack-quantized": Fp4("MXFP4", "weight_packed"),
    "quark-mxfp4": Fp4("MXFP4", "weight"),
    "pack-quantized": PackQuantized("int4", "weight_packed"),
    "gptq": Gptq("GPTQ", "qweight"),
    "awq": Awq("AWQ", "qweight"),
}
