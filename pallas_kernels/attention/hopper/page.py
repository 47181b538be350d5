"""What the kernels do to one page of one head's keys or values in shared memory. The caller commits the writes."""

import math

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention.pages import PAGE_SIZE
from pallas_kernels.attention.tiles import HEAD_DIM
from pallas_kernels.common.mosaic import WGMMA, Ref, iota

Scalar = Int32[Array, ""]

PAGE = (PAGE_SIZE, HEAD_DIM)


def to_exponent(dim: int) -> float:
    """What turns a product of a query and a key into a power of two."""
    return dim**-0.5 * math.log2(math.e)


TO_EXPONENT = to_exponent(HEAD_DIM)

# A page passes through registers a part at a time, since all of it at once would spill.
_PIECE = 64
HALVES = [pl.ds(first, _PIECE) for first in range(0, HEAD_DIM, _PIECE)]


def fetch(stored: Ref, scales: Ref | None, index: tuple[Array, Array], tile: Ref, tile_scales: Ref, done: Ref) -> None:
    """Start to copy the page and head `index`. `done` gets one arrival, or two if there are scales."""
    plgpu.copy_gmem_to_smem(stored.at[index], tile, done)
    if scales is not None:
        plgpu.copy_gmem_to_smem(scales.at[index], tile_scales, done)


def dequantize(narrow: Float[Ref, "keys dim"], scales: Float32[Ref, " keys"], wide: Float[Ref, "keys dim"]) -> None:
    """Turn FP8 rows and their scales into 16-bit numbers."""

    @pl.loop(0, PAGE_SIZE // _PIECE)
    def _(band: Scalar) -> None:
        rows = pl.ds(band * _PIECE, _PIECE)
        factors = plgpu.load(scales.at[rows], layout=WGMMA.reduce(1))
        for columns in HALVES:
            piece = plgpu.load(narrow.at[rows, columns], layout=WGMMA).astype(jnp.float32)
            wide[rows, columns] = (piece * lax.broadcast_in_dim(factors, piece.shape, (0,))).astype(wide.dtype)


def clear_tail(values: Float[Ref, "keys dim"], live: Scalar) -> None:
    """Zero the rows from `live` on, if any. A weight of zero would not stop a NaN in an unwritten position."""

    @pl.loop(lax.div(jnp.maximum(live, 0), _PIECE), PAGE_SIZE // _PIECE)
    def _(band: Scalar) -> None:
        rows = pl.ds(band * _PIECE, _PIECE)
        for columns in HALVES:
            piece = plgpu.load(values.at[rows, columns], layout=WGMMA)
            values[rows, columns] = jnp.where(iota(piece.shape, 0) < live - rows.start, piece, 0.0)
