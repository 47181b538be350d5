"""The grouped matmul kernel."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.dispatch import launcher
from pallas_kernels.matmul.dense import SwiGLU
from pallas_kernels.matmul.hopper import consumer
from pallas_kernels.matmul.hopper.ring import Operands, Ring, produce
from pallas_kernels.matmul.tiles import CONSUMERS, SLAB, Tiling
from pallas_kernels.mosaic import Ref

# The three warpgroups start with 168 registers a thread, and these add up to the same.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


@functools.cache
def grouped_matmul(tiling: Tiling, activation: SwiGLU | None) -> Callable[[Operands], Array]:
    """The launch for one tiling. Rows of tiles that have no work are left unwritten.

    With an activation it gives the neurons [rows, out], in the dtype of x, or in float32 if x is FP8. Without one it
    gives the float32 products [splits, matrices, rows, out].
    """

    @launcher
    def launch(operands: Operands, *, interpret: plgpu.InterpretGPUParams | None) -> Array:
        shape = (operands.tiles(tiling) * tiling.tokens, operands.features)
        narrow = activation is not None and operands.x_scales is None
        out = jax.ShapeDtypeStruct(
            shape if activation else (tiling.splits, len(operands.weights), *shape),
            operands.x.dtype if narrow else jnp.float32,
        )
        # Before jax 0.12 the interpreter cannot take wgmma's left operand from registers.
        detour = interpret is not None and jax.__version_info__ < (0, 12)

        def body(operands: Operands, out: Ref, ring: Ring, staging: Ref | None, operand: Ref | None) -> None:
            thread = lax.axis_index("warpgroup")

            @pl.when(thread == CONSUMERS)
            def _() -> None:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
                produce(operands, ring, tiling)

            @pl.when(thread < CONSUMERS)
            def _() -> None:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
                own = [None if ref is None else ref.at[thread] for ref in (staging, operand)]
                consumer.Consumer(operands, ring, tiling, thread, *own).run(out, activation)

        return plgpu.kernel(
            body,
            out_type=out,
            scratch_types=[
                Ring.allocate(operands, tiling),
                plgpu.SMEM((CONSUMERS, tiling.tokens, SLAB), out.dtype) if narrow else None,
                plgpu.SMEM((CONSUMERS, SLAB, 64), operands.x.dtype) if detour else None,
            ],
            grid=(tiling.blocks,),
            grid_names=("block",),
            num_threads=CONSUMERS + 1,
            thread_name="warpgroup",
            kernel_name="gated_matmul" if len(operands.weights) == 2 else "grouped_matmul",
            # The fast exp is good to 2**-22, far finer than the neurons are rounded.
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=interpret,
        )(operands)

    return launch
