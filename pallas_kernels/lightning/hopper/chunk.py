"""What a prefill block does with one chunk of one segment. C is tokens, D the head's width, E the block's columns.

Two rules hold throughout, and the interpreter checks neither. Whatever a thread writes to shared memory is committed
before wgmma or a copy reads it. Reading an accumulator waits for its wgmma, and `_matmul` does so before it returns,
so no operand is in use when it is next written.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.lightning.tiles import TILES

# JAX has no public type for a kernel's references and their views.
Ref: TypeAlias = Any

WGMMA = plgpu.Layout.WGMMA


class Rows(NamedTuple):
    """The rows of a chunk that belong to the segment: `first` to `stop`, exclusive."""

    first: Int32[Array, ""]
    stop: Int32[Array, ""]

    @property
    def whole(self) -> Bool[Array, ""]:
        return self.stop - self.first == TILES.chunk


def zeros(shape: tuple[int, int]) -> Float32[Array, "M N"]:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), WGMMA)


def clear_other_rows(rows: Rows, *tiles: Ref) -> None:
    """Zero what was loaded from a gap or a neighbour. A weight of zero would not stop its NaN."""

    @pl.when(~rows.whole)
    def _() -> None:
        for tile in tiles:
            row = _iota(tile.shape, 0)
            tile[...] = jnp.where((row >= rows.first) & (row < rows.stop), plgpu.load(tile, layout=WGMMA), 0.0)
        plgpu.commit_smem()


def outputs(
    q: Float[Ref, "C D"],
    k: Float[Ref, "C D"],
    v: Float[Ref, "C E"],
    state: Float32[Array, "D E"],
    slope: Float32[Array, ""],
    rows: Rows,
) -> Float32[Array, "C E"]:
    """What the chunk's own tokens contribute, plus what the state entering it does."""

    def from_state(smem: Ref) -> Float32[Array, "C E"]:
        scale = _narrow(state, smem, summed=0)
        return _matmul(q, smem) * scale * _row_decay(slope, _row() - rows.first + 1, v.shape)

    def from_tokens(smem: Ref) -> Float32[Array, "C E"]:
        scale = _narrow(_matmul(q, k.transpose((1, 0))) * _causal_decay(slope, rows), smem, summed=1)
        return _matmul(smem, v) * scale

    out = pl.run_scoped(from_state, plgpu.SMEM(state.shape, q.dtype))
    return out + pl.run_scoped(from_tokens, plgpu.SMEM((TILES.chunk, TILES.chunk), q.dtype))


def advance(
    k: Float[Ref, "C D"], v: Float[Ref, "C E"], state: Float32[Array, "D E"], slope: Float32[Array, ""], rows: Rows
) -> Float32[Array, "D E"]:
    """The state that leaves the chunk."""

    def compute(v_smem: Ref) -> Float32[Array, "D E"]:
        values = plgpu.load(v, layout=WGMMA).astype(jnp.float32)
        v_smem[...] = (values * _row_decay(slope, rows.stop - 1 - _row(), v.shape)).astype(v.dtype)
        plgpu.commit_smem()
        return _matmul(k.transpose((1, 0)), v_smem)

    return _decay(slope, rows.stop - rows.first) * state + pl.run_scoped(compute, plgpu.SMEM(v.shape, v.dtype))


def store(out: Float32[Ref, "C E"], values: Float32[Array, "C E"], rows: Rows) -> None:
    """Write the segment's rows of a chunk and no others, since another block may be writing those."""

    @pl.when(rows.whole)
    def _() -> None:
        out[...] = values

    def store_part(smem: Ref) -> None:
        smem[...] = values
        plgpu.commit_smem()
        # A copy's size is fixed when it is compiled, so there is one for each binary digit of the count.
        count = rows.stop - rows.first
        for size in (1 << digit for digit in range((TILES.chunk - 1).bit_length())):
            span = pl.ds(rows.first + (count & (size - 1)), size)
            pl.when((count & size) != 0)(functools.partial(plgpu.copy_smem_to_gmem, smem.at[span], out.at[span]))
        plgpu.wait_smem_to_gmem(0)

    pl.when(~rows.whole)(lambda: pl.run_scoped(store_part, plgpu.SMEM(values.shape, jnp.float32)))


def _narrow(values: Float32[Array, "M N"], smem: Ref, summed: int) -> Float32[Array, "C E"] | float:
    """Commit an operand in 16 bits, and return the factor for its product, which sums over axis `summed`."""
    if smem.dtype == jnp.bfloat16:
        smem[...] = values.astype(smem.dtype)
        plgpu.commit_smem()
        return 1.0
    # float16 stops at 65504, and scores and states do not.
    scale = jnp.maximum(jnp.abs(values).max(summed) * 2.0**-15, 2.0**-100)
    kept = (1 - summed,)
    smem[...] = (values * lax.broadcast_in_dim(1.0 / scale, values.shape, kept)).astype(smem.dtype)
    plgpu.commit_smem()
    return lax.broadcast_in_dim(scale, (TILES.chunk, TILES.columns), kept)


def _matmul(a: Float[Ref, "M K"], b: Float[Ref, "K N"]) -> Float32[Array, "M N"]:
    def multiply(accumulator: Ref) -> Float32[Array, "M N"]:
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def _decay(slope: Float32[Array, ""], steps: Int32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    # Negative steps belong to rows that are masked. Clamping keeps those finite.
    return jnp.exp(-slope * jnp.maximum(steps, 0).astype(jnp.float32))


def _causal_decay(slope: Float32[Array, ""], rows: Rows) -> Float32[Array, "C C"]:
    """How much of token j is left at token i."""
    shape = (TILES.chunk, TILES.chunk)
    # Rows past the segment's end do not matter. Capping them ties this to the chunk, where otherwise the compiler
    # would hold the whole matrix in registers across the loop, and spill.
    steps = jnp.minimum(_iota(shape, 0), rows.stop) - _iota(shape, 1)
    return jnp.where(steps >= 0, _decay(slope, steps), 0.0)


def _row_decay(slope: Float32[Array, ""], steps: Int32[Array, " C"], shape: tuple[int, ...]) -> Float32[Array, "C E"]:
    return lax.broadcast_in_dim(_decay(slope, steps), shape, (0,))


def _row() -> Int32[Array, " C"]:
    return plgpu.broadcasted_iota(jnp.int32, (TILES.chunk,), 0, layout=WGMMA.reduce(1))


def _iota(shape: tuple[int, ...], axis: int) -> Int32[Array, "M N"]:
    # Broadcast from a vector, which takes half the registers of a two-dimensional iota.
    vector = plgpu.broadcasted_iota(jnp.int32, (shape[axis],), 0, layout=WGMMA.reduce(1 - axis))
    return lax.broadcast_in_dim(vector, shape, (axis,))
