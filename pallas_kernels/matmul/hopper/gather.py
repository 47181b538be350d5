"""The kernel that fills tiles with their tokens, for a device that holds only some of the experts.

There must be tiles enough for every choice to fall on this device, but few of them have an expert. XLA's gather would
write them all, and this writes only those.

One block     one share of a tile's rows, with one warpgroup. It ends at once if the tile has no expert.
Registers     a few whole rows. Nothing is in shared memory, and every source is a token.
"""

import functools
from collections.abc import Callable

import jax
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int32

from pallas_kernels.common.mosaic import Interpret, Ref, kernel
from pallas_kernels.dispatch import launcher
from pallas_kernels.matmul.tiles import TILES


@functools.cache
def gather_tiles(count: int) -> Callable[..., Float[Array, "rows in"]]:
    """The launch of `x[sources]`, for a stack of `count` experts. `in` is a multiple of 128."""

    @launcher
    def launch(x: Array, sources: Array, experts: Array, *, interpret: Interpret) -> Array:
        out = jax.ShapeDtypeStruct((len(sources), x.shape[1]), x.dtype)
        grid = {"block": len(sources) // TILES.gathered_rows}
        gather = kernel(functools.partial(_body, count), interpret, grid, out, kernel_name="gather_tiles")
        return gather(x, sources, experts)

    return launch


def _body(
    count: int,
    x: Float[Ref, "tokens in"],
    sources: Int32[Ref, " rows"],
    experts: Int32[Ref, " tiles"],
    out: Float[Ref, "rows in"],
) -> None:
    first = lax.axis_index("block") * TILES.gathered_rows
    together = TILES.gathered_together(x.shape[1] * x.dtype.itemsize)

    @pl.when(experts[lax.div(first, sources.shape[0] // experts.shape[0])] < count)
    def _() -> None:
        @pl.loop(0, TILES.gathered_rows // together)
        def _(turn: Int32[Array, ""]) -> None:
            rows = [first + turn * together + offset for offset in range(together)]
            for row, values in zip(rows, [x[sources[row]] for row in rows], strict=True):
                out[row] = values
