"""Several tokens a row, with the decode kernel's tiling and its arithmetic, so that the states are the same.

One block     64 of the 128 columns of one head's state, for one row
Shared        that float32 tile, which one copy brings and, in committing, one takes back
Registers     the same tile, while the tokens pass over it

The barrier is waited on once, and only if the copy was started. The new tile is committed before it is sent, and the
block ends only once that copy has read it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.common.mosaic import WGMMA, Interpret, Ref, kernel, zeros
from pallas_kernels.dispatch import launcher
from pallas_kernels.lightning.hopper.decode_kernel import expm1
from pallas_kernels.lightning.segments import Drafted, Pool, Rows, Slopes
from pallas_kernels.lightning.tiles import TILES

Tile = Float32[Array, "D E"]
Scalar = Int32[Array, ""]


@launcher
def verify(
    q: Drafted, k: Drafted, v: Drafted, slopes: Slopes, pool: Pool, initial: Rows, *, interpret: Interpret
) -> Float32[Array, "B W H D"]:
    out = jax.ShapeDtypeStruct(q.shape, jnp.float32)
    return _kernel(_verify, "lightning_verify", k, out, interpret)(q, k, v, slopes, pool, initial)


@launcher
def commit(
    k: Drafted,
    v: Drafted,
    slopes: Slopes,
    pool: Pool,
    initial: Rows,
    final: Rows,
    counts: Rows,
    *,
    interpret: Interpret,
) -> Pool:
    pool_ref = jax.new_ref(pool)
    _kernel(_commit, "lightning_commit", k, (), interpret)(k, v, slopes, pool_ref, initial, final, counts)
    return jax.freeze(pool_ref)


def _kernel(body: Callable[..., None], name: str, k: Drafted, out: Any, interpret: Interpret) -> Callable[..., Any]:
    rows, _, heads, dim = k.shape
    grid = {"row": rows, "head": heads, "part": dim // TILES.decode_columns}
    scratch = plgpu.SMEM((dim, TILES.decode_columns), jnp.float32), plgpu.Barrier()
    return kernel(body, interpret, grid, out, *scratch, compiler_params=None, kernel_name=name)


class _Block:
    def __init__(self, k: Ref, v: Ref, slopes: Ref, smem: Float32[Ref, "D E"]) -> None:
        self.row, self.head, self._smem = lax.axis_index("row"), lax.axis_index("head"), smem
        self.columns = pl.ds(lax.axis_index("part") * smem.shape[1], smem.shape[1])
        self._k, self._v, self._shrink = k, v, expm1(-slopes[self.head])

    def read(self, pool: Float32[Ref, "R H D D"], source: Scalar, arrived: Ref) -> Tile:
        def copy() -> Tile:
            plgpu.copy_gmem_to_smem(pool.at[source, self.head, :, self.columns], self._smem, arrived)
            plgpu.barrier_wait(arrived)
            return plgpu.load(self._smem, layout=WGMMA)

        return lax.cond((source >= 0) & (source < pool.shape[0]), copy, lambda: zeros(self._smem.shape))

    def along(self, axis: int, x: Float[Ref, "B W H D"], token: Scalar) -> Tile:
        own = x.at[self.row, token, self.head, self.columns if axis else slice(None)]
        values = plgpu.load(own, layout=WGMMA.reduce(1 - axis), optimized=False)
        return lax.broadcast_in_dim(values.astype(jnp.float32), self._smem.shape, (axis,))

    def advance(self, token: Scalar, state: Tile) -> Tile:
        return state + self._shrink * state + self.along(0, self._k, token) * self.along(1, self._v, token)


def _verify(q: Ref, k: Ref, v: Ref, slopes: Ref, pool: Ref, initial: Ref, out: Ref, smem: Ref, arrived: Ref) -> None:
    block = _Block(k, v, slopes, smem)

    def step(token: Scalar, state: Tile) -> Tile:
        state = block.advance(token, state)
        out[block.row, token, block.head, block.columns] = (block.along(0, q, token) * state).sum(0)
        return state

    lax.fori_loop(0, q.shape[1], step, block.read(pool, initial[block.row], arrived))


def _commit(
    k: Ref, v: Ref, slopes: Ref, pool: Ref, initial: Ref, final: Ref, counts: Ref, smem: Ref, arrived: Ref
) -> None:
    block = _Block(k, v, slopes, smem)
    target = final[block.row]

    @pl.when((target >= 0) & (target < pool.shape[0]))
    def _() -> None:
        smem[...] = lax.fori_loop(0, counts[block.row], block.advance, block.read(pool, initial[block.row], arrived))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, pool.at[target, block.head, :, block.columns])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
