"""The public products: their contract, the checks of their arguments, and the choice of implementation."""

from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.dispatch import Kernels
from pallas_kernels.matmul import dense, xla
from pallas_kernels.matmul.dense import MLPWeights, SwiGLU
from pallas_kernels.matmul.quantized import Weight, format_of

_SILU = SwiGLU()


def linear(
    x: Float[Array, "tokens in"], weight: Weight, *, kernels: Kernels = "auto", fp8_activations: bool = False
) -> Float32[Array, "tokens out"]:
    """`x @ weight.T`, for a weight stored [out, in]."""
    _check_formats([weight], fp8_activations)
    return dense.matmul(x, weight, fp8_activations)


def mlp(
    x: Float[Array, "tokens hidden"],
    weights: MLPWeights,
    activation: SwiGLU = _SILU,
    *,
    kernels: Kernels = "auto",
    fp8_activations: bool = False,
) -> Float32[Array, "tokens hidden"]:
    """`activation(x @ gate.T, x @ up.T) @ down.T`."""
    _check_formats(list(weights), fp8_activations)
    return dense.mlp(x, weights, activation, fp8_activations)


def routed_mlp(
    x: Float[Array, "tokens hidden"],
    experts: Int[Array, "tokens chosen"],
    shares: Float32[Array, "tokens chosen"],
    weights: MLPWeights,
    activation: SwiGLU = _SILU,
    *,
    total_experts: int | None = None,
    kernels: Kernels = "auto",
    fp8_activations: bool = False,
) -> Float32[Array, "tokens hidden"]:
    """Each token's chosen experts' outputs, summed by their shares. A choice outside the stack is skipped."""
    _check_formats(list(weights), fp8_activations)
    size = xla.tile_size(*experts.shape, total_experts or weights.gate.shape[0])
    return xla.routed_mlp(x, experts, shares, weights, size, activation, fp8_activations)


def _check_formats(weights: list[Weight], fp8_activations: bool) -> None:
    for name in map(format_of, weights):
        if fp8_activations and name != "FP8 blocks":
            raise ValueError(f"fp8_activations=True needs weights in FP8 blocks, and these are {name}")
