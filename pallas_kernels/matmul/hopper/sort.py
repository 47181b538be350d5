"""The kernel that does `route` and fills the tiles, for the few tokens of a decode step.

One block     one choice. It counts every expert's choices for itself, which costs less than a second launch, and so
              finds its own row and copies its token there. Block n also marks tile n if that has no work.
Shared        only what a reduction across warps needs
Registers     the comparisons of 64 experts with some of the choices, and one token

Blocks write distinct rows, and a tile's expert is written either by the block of its first row or as having no work, so
they cannot race. Spare rows are left unwritten: no row of a product depends on another.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels.common.mosaic import WGMMA, Interpret, Ref, iota, kernel
from pallas_kernels.dispatch import launcher
from pallas_kernels.matmul.routing import Routes, most_tiles
from pallas_kernels.matmul.tiles import SLAB, TILES


def sorts(x: Float[Array, "tokens in"], choices: Int32[Array, "tokens chosen"]) -> bool:
    return len(x) > 1 and choices.size % 8 == 0 and choices.size <= TILES.sorted_choices and x.shape[1] % 128 == 0


@functools.cache
def sort_into_tiles(count: int, size: int, dtype: jnp.dtype) -> Callable[..., tuple[Float[Array, "rows in"], Routes]]:
    """The launch for a stack of `count` experts and tiles of `size` rows in `dtype`."""

    @launcher
    def launch(x: Array, choices: Array, *, interpret: Interpret) -> tuple[Array, Routes]:
        tiles = most_tiles(choices.size, count, size)
        out = [jax.ShapeDtypeStruct((tiles * size, x.shape[1]), dtype)]
        out += [jax.ShapeDtypeStruct((length,), jnp.int32) for length in (tiles, choices.size)]
        sort = kernel(
            functools.partial(_body, count), interpret, {"choice": choices.size}, out, kernel_name="sort_choices"
        )
        tiled, experts, rows = sort(x, choices.ravel())
        return tiled, Routes(experts, None, rows.reshape(choices.shape))

    return launch


def _body(
    count: int,
    x: Float[Ref, "tokens in"],
    choices: Int32[Ref, " choices"],
    tiled: Float[Ref, "rows in"],
    experts: Int32[Ref, " tiles"],
    rows: Int32[Ref, " choices"],
) -> None:
    index, (total,), (tiles,) = lax.axis_index("choice"), choices.shape, experts.shape
    own, size, shape = choices[index], tiled.shape[0] // tiles, (SLAB, math.gcd(total, 64))
    here = (own >= 0) & (own < count)

    def tally(band: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        """The tiles in use, and this choice's row, as far as one band of experts decides them."""

        def compare(step: Array, counts: tuple[Array, Array]) -> tuple[Array, Array]:
            keys = plgpu.load(choices.at[pl.ds(step * shape[1], shape[1])], layout=WGMMA.reduce(0), optimized=False)
            same = lax.broadcast_in_dim(keys, shape, (1,)) == band * SLAB + iota(shape, 0)
            earlier = same & (step * shape[1] + iota(shape, 1) < index)
            return counts[0] + same.astype(jnp.int32).sum(1), counts[1] + earlier.astype(jnp.int32).sum(1)

        expert = band * SLAB + plgpu.broadcasted_iota(jnp.int32, (SLAB,), 0, layout=WGMMA.reduce(1))
        totals, ranks = lax.fori_loop(0, total // shape[1], compare, (0 * expert, 0 * expert))
        needed = jnp.where(expert < count, lax.div(totals + size - 1, size), 0)
        return sums[0] + needed.sum(), sums[1] + jnp.where(
            expert < own, needed * size, jnp.where(expert == own, ranks, 0)
        ).sum()

    @pl.when(~here)
    def _() -> None:
        rows[index] = jnp.int32(-1)

    @pl.when(here | (index < tiles))
    def _() -> None:
        used, row = lax.fori_loop(0, pl.cdiv(count, SLAB), tally, (jnp.int32(0), jnp.int32(0)))

        @pl.when((index >= used) & (index < tiles))
        def _() -> None:
            experts[index] = jnp.int32(count)

        @pl.when(here)
        def _() -> None:
            rows[index], tiled[row] = row, x[lax.div(index, total // x.shape[0])].astype(tiled.dtype)

        @pl.when(here & (lax.rem(row, size) == 0))
        def _() -> None:
            experts[lax.div(row, size)] = own
