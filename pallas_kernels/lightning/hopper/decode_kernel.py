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

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.common.mosaic import WGMMA, Interpret, Ref, kernel, zeros
from pallas_kernels.dispatch import launcher
from pallas_kernels.lightning.segments import Pool, Rows, Slopes, Tokens
from pallas_kernels.lightning.tiles import TILES


@launcher
def decode(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    slopes: Slopes,
    pool: Pool,
    initial_index: Rows,
    final_index: Rows,
    *,
    interpret: Interpret,
) -> tuple[Float32[Array, "T H D"], Pool]:
    """One step of the recurrence for each row. An index outside the pool means no row."""
    rows, heads, dim = q.shape
    pool_ref = jax.new_ref(pool)
    grid = {"row": rows, "head": heads, "part": dim // TILES.decode_columns}
    shape = jax.ShapeDtypeStruct(q.shape, jnp.float32)
    scratch = plgpu.SMEM((dim, TILES.decode_columns), jnp.float32), plgpu.Barrier()
    # A decay compounds from step to step, so this kernel alone takes no fast approximations.
    step = kernel(_lightning_decode, interpret, grid, shape, *scratch, compiler_params=None)
    out = step(q, k, v, slopes, initial_index, final_index, pool_ref)
    return out, jax.freeze(pool_ref)


def _lightning_decode(
    q: Float[Ref, "B H D"],
    k: Float[Ref, "B H D"],
    v: Float[Ref, "B H D"],
    slopes: Float32[Ref, " H"],
    initial_index: Int32[Ref, " B"],
    final_index: Int32[Ref, " B"],
    pool: Float32[Ref, "R H D D"],
    out: Float32[Ref, "B H D"],
    smem: Float32[Ref, "D E"],
    arrived: Ref,
) -> None:
    row, head = lax.axis_index("row"), lax.axis_index("head")
    columns = pl.ds(lax.axis_index("part") * TILES.decode_columns, TILES.decode_columns)
    source, target = initial_index[row], final_index[row]
    reads, writes = ((index >= 0) & (index < pool.shape[0]) for index in (source, target))

    def along(axis: int, vector: Ref) -> Float32[Array, "D E"]:
        values = plgpu.load(vector, layout=WGMMA.reduce(1 - axis), optimized=False)
        return lax.broadcast_in_dim(values.astype(jnp.float32), smem.shape, (axis,))

    def incoming() -> Float32[Array, "D E"]:
        plgpu.barrier_wait(arrived)
        return plgpu.load(smem, layout=WGMMA)

    pl.when(reads)(lambda: plgpu.copy_gmem_to_smem(pool.at[source, head, :, columns], smem, arrived))
    queries, keys, values = along(0, q.at[row, head]), along(0, k.at[row, head]), along(1, v.at[row, head, columns])
    shrink = _expm1(-slopes[head])
    state = lax.cond(reads, incoming, lambda: zeros(smem.shape))
    state = state + shrink * state + keys * values

    @pl.when(writes)
    def _() -> None:
        smem[...] = state
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, pool.at[target, head, :, columns])

    out[row, head, columns] = (queries * state).sum(0)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _expm1(x: Float32[Array, ""]) -> Float32[Array, ""]:
    """Keeps the digits that a decay near 1 would lose, as in the XLA version. Mosaic has tanh, but no expm1."""
    half = jnp.tanh(0.5 * x)
    return 2 * half / (1 - half)
