"""The decode kernel: one read and one write of each state, and no tensor cores, so nothing is rounded to 16 bits.

One block     64 of the 128 columns of one head's state, for one row, with one warpgroup. An output sums down a
              column, so blocks share nothing.
Shared        that float32 tile [128, 64], which one copy brings and one takes back
Registers     the same tile

A block is small so that several fit on an SM, some loading while others store, and so that one row of 64 heads
already has a block for nearly every SM. It takes the op's arguments as they are, so the op is a single launch.

The barrier is waited on once, and only if the copy was started. The new tile is committed before it is sent, and the
block ends only once that copy has read it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from pallas_kernels.common.mosaic import WGMMA, Interpret, Ref, kernel, zeros
from pallas_kernels.dispatch import launcher
from pallas_kernels.lightning.segments import Pool, Rows, Slopes, Tokens
from pallas_kernels.lightning.tiles import TILES

Results = tuple[Float32[Array, "T H D"], Pool, Float32[Array, "T terms"]]


def decode(
    q: Tokens, k: Tokens, v: Tokens, slopes: Slopes, pool: Pool, initial_index: Rows, final_index: Rows
) -> tuple[Float32[Array, "T H D"], Pool]:
    """One step of the recurrence for each row. An index outside the pool means no row."""
    return launcher(functools.partial(_launch, None))((q, k, v), slopes, None, pool, initial_index, final_index)[:2]


def activate_and_decode(
    projected: Array, slopes: Array, first_head: Array, pool: Pool, initial: Rows, final: Rows, dtype: DTypeLike
) -> Results:
    return launcher(functools.partial(_launch, dtype))((projected,), slopes, first_head, pool, initial, final)


def _launch(
    dtype: DTypeLike | None,
    inputs: tuple[Array, ...],
    slopes: Slopes,
    first_head: Array | None,
    pool: Pool,
    *indices: Rows,
    interpret: Interpret,
) -> Results:
    """With a `dtype` the one input is the projections, and otherwise the inputs are q, k and v."""
    rows, (heads, dim), pool_ref = len(inputs[0]), pool.shape[1:3], jax.new_ref(pool)
    grid = {"row": rows, "head": heads, "part": dim // TILES.decode_columns}
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((rows, heads, dim), tuple(grid.values()))]
    scratch = plgpu.SMEM((dim, TILES.decode_columns), jnp.float32), plgpu.Barrier()
    # A decay compounds from step to step, so this kernel takes no fast approximations.
    body, options = functools.partial(_body, dtype), {"compiler_params": None, "kernel_name": "lightning_decode"}
    out, squares = kernel(body, interpret, grid, shapes, *scratch, **options)(
        inputs, slopes, first_head, *indices, pool_ref
    )
    return out, jax.freeze(pool_ref), squares.reshape(rows, -1)


def _body(
    dtype: DTypeLike | None,
    inputs: tuple[Ref, ...],
    slopes: Float32[Ref, " all_heads"],
    first_head: Int32[Ref, " 1"] | None,
    initial_index: Int32[Ref, " B"],
    final_index: Int32[Ref, " B"],
    pool: Float32[Ref, "R H D D"],
    out: Float32[Ref, "B H D"],
    squares: Float32[Ref, "B H parts"],
    smem: Float32[Ref, "D E"],
    arrived: Ref,
) -> None:
    row, head = lax.axis_index("row"), lax.axis_index("head")
    whole, columns = pl.ds(0, smem.shape[0]), pl.ds(lax.axis_index("part") * smem.shape[1], smem.shape[1])
    source, target = initial_index[row], final_index[row]
    reads, writes = ((index >= 0) & (index < pool.shape[0]) for index in (source, target))

    def along(axis: int, part: int, channels: Any) -> Float32[Array, "D E"]:
        """Part 0, 1 or 2 is q, k or v."""
        load = functools.partial(plgpu.load, layout=WGMMA.reduce(1 - axis), optimized=False)
        if dtype is None:
            values = load(inputs[part].at[row, head, channels])
        else:
            values = load(inputs[0].at[row, pl.ds((3 * head + part) * smem.shape[0] + channels.start, channels.size)])
            values = (values / (1 + jnp.exp(-values))).astype(dtype)
        return lax.broadcast_in_dim(values.astype(jnp.float32), smem.shape, (axis,))

    def incoming() -> Float32[Array, "D E"]:
        plgpu.barrier_wait(arrived)
        return plgpu.load(smem, layout=WGMMA)

    pl.when(reads)(lambda: plgpu.copy_gmem_to_smem(pool.at[source, head, :, columns], smem, arrived))
    queries, keys, values = along(0, 0, whole), along(0, 1, whole), along(1, 2, columns)
    shrink = expm1(-slopes[head if first_head is None else first_head[0] + head])
    state = lax.cond(reads, incoming, lambda: zeros(smem.shape))
    state = state + shrink * state + keys * values

    @pl.when(writes)
    def _() -> None:
        smem[...] = state
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, pool.at[target, head, :, columns])

    out[row, head, columns] = result = (queries * state).sum(0)
    squares[row, head, lax.axis_index("part")] = (result * result).sum()
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def expm1(x: Float32[Array, ""]) -> Float32[Array, ""]:
    """Keeps the digits that a decay near 1 would lose, as in the XLA version. Mosaic has tanh, but no expm1."""
    half = jnp.tanh(0.5 * x)
    return 2 * half / (1 - half)
