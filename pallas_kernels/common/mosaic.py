"""Small pieces that the Hopper kernels share. Mosaic GPU is slow to import, so only they import this."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.dispatch import interprets

# JAX has no public type for a kernel's references and their views.
Ref: TypeAlias = Any
Interpret: TypeAlias = plgpu.InterpretGPUParams | None

WGMMA = plgpu.Layout.WGMMA


def kernel(
    body: Callable[..., None], interpret: Interpret, grid: dict[str, int], out: Any, *scratch: Any, **options: Any
) -> Callable[..., Any]:
    """`plgpu.kernel` over a named grid. Its fast exp is good to 2**-22, far finer than the 16-bit values it scales."""
    options = {"scratch_types": scratch, "compiler_params": plgpu.CompilerParams(approx_math=True), **options}
    sizes, names = tuple(grid.values()), tuple(grid)
    return plgpu.kernel(body, out_type=out, grid=sizes, grid_names=names, interpret=interpret, **options)


def zeros(shape: tuple[int, ...]) -> Float32[Array, "M N"]:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), WGMMA)


def iota(shape: tuple[int, ...], axis: int) -> Int32[Array, "M N"]:
    # Broadcast from a vector, which takes half the registers of a two-dimensional iota.
    vector = plgpu.broadcasted_iota(jnp.int32, (shape[axis],), 0, layout=WGMMA.reduce(1 - axis))
    return lax.broadcast_in_dim(vector, shape, (axis,))


def product(a: Float[Ref, "M K"], b: Float[Ref, "K N"]) -> Float32[Array, "M N"]:
    """Reading the accumulator waits for the wgmma, so both operands are free again when this returns."""

    def multiply(accumulator: Ref) -> Float32[Array, "M N"]:
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def product_from_registers(
    a: Float[Array, "M K"],
    b: Float[Ref, "K N"],
    onto: Float32[Array, "M N"] | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> Float32[Array, "M N"]:
    """`onto + a @ b`, awaited like `product`. `meanwhile` runs between issuing it and waiting."""
    if jax.__version_info__ < (0, 12) and interprets():
        # That interpreter's wgmma takes neither `a` nor `onto` from registers. The compiler's takes both.
        result = jnp.dot(a, b[...], preferred_element_type=jnp.float32)
        plgpu.commit_smem()
        meanwhile()
        return result if onto is None else onto + result

    def multiply(accumulator: Ref) -> None:
        plgpu.wgmma(accumulator, a, b)
        meanwhile()

    return pl.run_state(multiply)(plgpu.ACC.init(zeros((a.shape[0], b.shape[1])) if onto is None else onto))


def store_small(destination: Ref, values: Array) -> None:
    """Write less than whole cache lines of global memory. jax 0.12 refuses unless told that this is meant."""
    if jax.__version_info__ < (0, 12):
        destination[...] = values
    else:
        plgpu.store(destination, values, optimized=False)
