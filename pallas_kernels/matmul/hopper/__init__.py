"""The matrix products on one Mosaic GPU kernel for Hopper."""

from pallas_kernels.matmul.hopper.products import linear, mlp, routed_mlp

__all__ = ["linear", "mlp", "routed_mlp"]
