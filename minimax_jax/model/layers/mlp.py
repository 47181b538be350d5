"""The MLP that every token goes through: a dense layer's, or the shared expert."""

from flax import nnx
from jaxtyping import Array, Float

from convert.config.model import ModelConfig
from minimax_jax.model.batch import Hidden
from minimax_jax.model.collectives import gather_tokens, scatter_tokens
from minimax_jax.model.layers.linear import Linear, product_options
from minimax_jax.model.sharding import ways
from minimax_jax.model.weights import Blueprint
from pallas_kernels.matmul import MLPWeights, SwiGLU, mlp

_TILE = 64


def activation(config: ModelConfig) -> SwiGLU:
    clamped = config.clamped_swiglu
    return SwiGLU() if clamped is None else SwiGLU(clamped.alpha, clamped.limit, offset=1.0)


class MLP(nnx.Module):
    """Its width is split over a group, so each device returns a different part of the output.

    A `width` that is given is split over all the groups, if that leaves whole tiles, so that they hold one copy.
    """

    def __init__(self, blueprint: Blueprint, width: int | None = None) -> None:
        self.config, self.dtype, mesh = blueprint.config, blueprint.dtype, blueprint.mesh
        self.spans_groups = ways(mesh, "batch") > 1 and width is not None and width % (_TILE * mesh.size) == 0
        axis = "global_mlp_width" if self.spans_groups else "mlp_width"
        self.gate_proj = Linear(blueprint / "gate_proj", (axis, None))
        self.up_proj = Linear(blueprint / "up_proj", (axis, None))
        self.down_proj = Linear(blueprint / "down_proj", (None, axis))

    def __call__(self, h: Hidden) -> Hidden:
        if self.spans_groups:
            return scatter_tokens(self.multiply(gather_tokens(h.astype(self.dtype))), self.dtype)
        return self.multiply(h)

    def multiply(self, h: Float[Array, "tokens hidden"]) -> Hidden:
        parts = self.gate_proj, self.up_proj, self.down_proj
        weights = MLPWeights._make(part.matrix for part in parts)
        return mlp(h.astype(self.dtype), weights, activation(self.config), **product_options(*parts))
