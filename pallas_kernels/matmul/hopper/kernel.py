"""The grouped matmul kernel. It computes `weight @ x.T`, so that a tile may hold as few as 8 tokens.

One block     stays on its SM and takes items in turn. An item is one tile of 8 to 128 tokens times 128 or 256 rows
              of its expert's matrix, or times 128 rows of both the gate and the up matrix. One warpgroup loads, and
              two multiply, each its own slabs of 64 rows, so that one keeps the tensor cores busy while the other
              dequantizes, scales or stores.
Shared        a ring of up to 8 stages, each with some columns of the tile and of the slabs, which are still quantized;
              and the activations on their way out
Registers     one or two float32 products [64, tokens] for each consumer, and the dequantized weights

Why it is safe. wgmma reads shared memory that only copies have written, and a consumer waits for all its wgmma before
it frees a stage, and commits if its threads read it. Threads store only activations for a copy to read: they wait for
the last copy, store, and commit. The weights' rows and the tile's expert are checked before use, and tiles are whole,
so nothing is out of range.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.common.mosaic import Interpret, Ref, kernel
from pallas_kernels.dispatch import launcher
from pallas_kernels.matmul.hopper.consumer import Activation, Consumer
from pallas_kernels.matmul.hopper.outlet import Outlet
from pallas_kernels.matmul.hopper.ring import Operands, Ring, produce
from pallas_kernels.matmul.tiles import CHUNK, CONSUMERS, SLAB, Tiling

# The three warpgroups start with 168 registers a thread, and these add up to the same.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


@functools.cache
def grouped_matmul(tiling: Tiling, activation: Activation | None) -> Callable[[Operands], Sequence[Array]]:
    """The launch for one tiling. The rows of a tile that has no expert are left unwritten.

    Without an activation it gives the float32 products [splits, matrices, rows, out]. With one it gives the activations
    [rows, out] in the dtype of x, and if that is FP8, their scales [out / 128, rows].
    """

    @launcher
    def launch(operands: Operands, *, interpret: Interpret) -> Sequence[Array]:
        # Before jax 0.12 the interpreter cannot take wgmma's left operand from registers.
        detour = interpret is not None and jax.__version_info__ < (0, 12)
        scratch: dict[str, Any] = {
            "ring": Ring.allocate(operands, tiling),
            "outlet": Outlet.allocate(tiling.tokens, operands.x.dtype) if activation else None,
            "detour": plgpu.SMEM((CONSUMERS, SLAB, CHUNK), operands.x.dtype) if detour else None,
        }
        body, out = functools.partial(_body, tiling, activation), _results(operands, tiling, activation)
        grid, threads = {"block": tiling.blocks}, {"num_threads": CONSUMERS + 1, "thread_name": "warpgroup"}
        name = "gated_matmul" if activation and len(operands.weights) == 2 else "grouped_matmul"
        return kernel(body, interpret, grid, out, scratch_types=scratch, kernel_name=name, **threads)(operands)

    return launch


def _results(operands: Operands, tiling: Tiling, activation: Activation | None) -> list[jax.ShapeDtypeStruct]:
    rows, features = operands.tiles(tiling) * tiling.tokens, operands.features
    if activation is None:
        return [jax.ShapeDtypeStruct((tiling.splits, len(operands.weights), rows, features), jnp.float32)]
    activations = jax.ShapeDtypeStruct((rows, features), operands.x.dtype)
    if operands.x_scales is None:
        return [activations]
    return [activations, jax.ShapeDtypeStruct((features // (CONSUMERS * SLAB), rows), jnp.float32)]


def _body(
    tiling: Tiling,
    activation: Activation | None,
    operands: Operands,
    *results: Ref,
    ring: Ring,
    outlet: Outlet | None,
    detour: Ref | None,
) -> None:
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup == CONSUMERS)
    def _() -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        produce(operands, ring, tiling)

    @pl.when(warpgroup < CONSUMERS)
    def _() -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        consumer = Consumer(operands, ring, tiling, warpgroup, detour)
        if activation and outlet:
            consumer.write_activations(activation, outlet, *results)
        else:
            consumer.write_products(*results)
