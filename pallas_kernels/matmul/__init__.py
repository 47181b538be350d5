"""Matrix products with plain or quantized weights: dense, and grouped by expert."""

from pallas_kernels.matmul.dense import MLPWeights, SwiGLU
from pallas_kernels.matmul.ops import linear, mlp, routed_mlp
from pallas_kernels.matmul.quantized import QuantizedWeight

__all__ = ["MLPWeights", "QuantizedWeight", "SwiGLU", "linear", "mlp", "routed_mlp"]
