"""The MLP that every token goes through: a dense layer's, or the shared expert."""

from flax import nnx

from convert.config.model import ModelConfig
from minimax_jax.model.batch import Hidden
from minimax_jax.model.layers.linear import Linear, product_options
from minimax_jax.model.weights import Blueprint
from pallas_kernels.matmul import MLPWeights, SwiGLU, mlp


def activation(config: ModelConfig) -> SwiGLU:
    clamped = config.clamped_swiglu
    return SwiGLU() if clamped is None else SwiGLU(clamped.alpha, clamped.limit, offset=1.0)


class MLP(nnx.Module):
    """Its width is split over all devices, so each returns a different part of the output and none is counted twice."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.config = blueprint.config
        self.dtype = blueprint.dtype
        self.gate_proj = Linear(blueprint / "gate_proj", ("mlp_width", None))
        self.up_proj = Linear(blueprint / "up_proj", ("mlp_width", None))
        self.down_proj = Linear(blueprint / "down_proj", (None, "mlp_width"))

    def __call__(self, h: Hidden) -> Hidden:
        parts = self.gate_proj, self.up_proj, self.down_proj
        weights = MLPWeights._make(part.matrix for part in parts)
        return mlp(h.astype(self.dtype), weights, activation(self.config), **product_options(*parts))
