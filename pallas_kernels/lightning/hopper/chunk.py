"""What a prefill block does with one chunk of one segment. C is tokens, D the head's width, E the block's columns.

Two rules hold throughout, and the interpreter checks neither. Whatever a thread writes to shared memory is committed
before wgmma or a copy reads it. And every product waits for its wgmma before it returns, while what the threads do
meanwhile writes to neither operand, so no operand is in use when it is next written or loaded.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.common.mosaic import WGMMA, Ref, iota, product, product_from_registers
from pallas_kernels.lightning.tiles import TILES

Scale: TypeAlias = Float32[Array, "*shape"] | None


class Rows(NamedTuple):
    """The rows of a chunk that belong to the segment: `first` to `stop`, exclusive."""

    first: Int32[Array, ""]
    stop: Int32[Array, ""]

    @property
    def whole(self) -> Bool[Array, ""]:
        return self.stop - self.first == TILES.chunk


def clear_other_rows(rows: Rows, *tiles: Ref) -> None:
    """Zero what was loaded from a gap or a neighbour. A weight of zero would not stop its NaN."""

    @pl.when(~rows.whole)
    def _() -> None:
        for tile in tiles:
            row = iota(tile.shape, 0)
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

    def compute(state_smem: Float[Ref, "D E"]) -> Float32[Array, "C E"]:
        def send_state() -> Scale:
            narrowed, scale = _narrow(state, q.dtype, by_row=False)
            _commit(narrowed, state_smem)
            return scale

        scores, state_scale = _product(q, k.transpose((1, 0)), send_state)
        from_state, (weights, weight_scale) = _product(
            q, state_smem, lambda: _narrow(scores * _causal_decay(slope, rows), v.dtype, by_row=True)
        )
        from_state = _scaled(from_state, state_scale) * _row_decay(slope, _row() - rows.first + 1, v.shape)
        return from_state + _scaled(product_from_registers(weights, v), weight_scale)

    return pl.run_scoped(compute, plgpu.SMEM(state.shape, q.dtype))


def advance(
    k: Float[Ref, "C D"], v: Float[Ref, "C E"], state: Float32[Array, "D E"], slope: Float32[Array, ""], rows: Rows
) -> Float32[Array, "D E"]:
    """The state that leaves the chunk."""

    def compute(v_smem: Ref) -> Float32[Array, "D E"]:
        values = plgpu.load(v, layout=WGMMA).astype(jnp.float32)
        _commit(values * _row_decay(slope, rows.stop - 1 - _row(), v.shape), v_smem)
        return product(k.transpose((1, 0)), v_smem)

    return _decay(slope, rows.stop - rows.first) * state + pl.run_scoped(compute, plgpu.SMEM(v.shape, v.dtype))


def store(out: Float32[Ref, "C E"], values: Float32[Array, "C E"], rows: Rows) -> None:
    """Write the segment's rows of a chunk and no others, since another block may be writing those."""

    @pl.when(rows.whole)
    def _() -> None:
        out[...] = values

    def store_part(smem: Ref) -> None:
        _commit(values, smem)
        # A copy's size is fixed when it is compiled, so there is one for each binary digit of the count.
        count = rows.stop - rows.first
        for size in (1 << digit for digit in range((TILES.chunk - 1).bit_length())):
            span = pl.ds(rows.first + (count & (size - 1)), size)
            pl.when((count & size) != 0)(functools.partial(plgpu.copy_smem_to_gmem, smem.at[span], out.at[span]))
        plgpu.wait_smem_to_gmem(0)

    pl.when(~rows.whole)(lambda: pl.run_scoped(store_part, plgpu.SMEM(values.shape, jnp.float32)))


def _narrow(values: Float32[Array, "M N"], dtype: jnp.dtype, *, by_row: bool) -> tuple[Float[Array, "M N"], Scale]:
    """An operand in 16 bits, and the factor that its product then needs: one for each row, or one for all."""
    if dtype == jnp.bfloat16:
        return values.astype(dtype), None

    def spread(x: Float32[Array, "*rows"]) -> Float32[Array, "*shape"]:
        return lax.broadcast_in_dim(x, values.shape, (0,)) if by_row else x

    # float16 stops at 65504, and scores and states do not. Scaled, it keeps its digits to 2**-29 of the largest.
    largest = jnp.abs(values).max(1)  # An axis at a time, since Mosaic never finishes compiling both at once.
    scale = jnp.maximum((largest if by_row else largest.max(0)) * 2.0**-15, 2.0**-100)
    return (values * spread(1.0 / scale)).astype(dtype), spread(scale)


def _scaled(values: Float32[Array, "C E"], scale: Scale) -> Float32[Array, "C E"]:
    return values if scale is None else values * scale


def _product(
    a: Float[Ref, "M K"], b: Float[Ref, "K N"], meanwhile: Callable[[], Any]
) -> tuple[Float32[Array, "M N"], Any]:
    """`a @ b`, and the result of `meanwhile`, which the threads compute while the tensor cores multiply."""

    def multiply(accumulator: Ref) -> tuple[Float32[Array, "M N"], Any]:
        plgpu.wgmma(accumulator, a, b)
        other = meanwhile()
        return accumulator[...], other

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def _commit(values: Float[Array, "M N"], smem: Ref) -> None:
    smem[...] = values.astype(smem.dtype)
    plgpu.commit_smem()


def _decay(slope: Float32[Array, ""], steps: Int32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    # Negative steps belong to rows that are masked. Clamping keeps those finite.
    return jnp.exp(-slope * jnp.maximum(steps, 0).astype(jnp.float32))


def _causal_decay(slope: Float32[Array, ""], rows: Rows) -> Float32[Array, "C C"]:
    """How much of token j is left at token i."""
    shape = (TILES.chunk, TILES.chunk)
    # Rows past the segment's end do not matter. Capping them ties this to the chunk, where otherwise the compiler
    # would hold the whole matrix in registers across the loop, and spill.
    steps = jnp.minimum(iota(shape, 0), rows.stop) - iota(shape, 1)
    return jnp.where(steps >= 0, _decay(slope, steps), 0.0)


def _row_decay(slope: Float32[Array, ""], steps: Int32[Array, " C"], shape: tuple[int, ...]) -> Float32[Array, "C E"]:
    return lax.broadcast_in_dim(_decay(slope, steps), shape, (0,))


def _row() -> Int32[Array, " C"]:
    return plgpu.broadcasted_iota(jnp.int32, (TILES.chunk,), 0, layout=WGMMA.reduce(1))
