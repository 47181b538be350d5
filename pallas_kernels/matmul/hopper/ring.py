"""The order of a block's work, and the ring of stages through which the producer hands it to the consumers.

Every warpgroup walks the same items and counts the same steps, and step n uses stage `n % stages`. The producer refills
a stage only after both consumers have freed it, so no barrier gets two phases ahead of a thread that waits on it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from pallas_kernels.common.mosaic import Ref
from pallas_kernels.matmul.quantized import QuantizedWeight, Weight
from pallas_kernels.matmul.tiles import CONSUMERS, SLAB, Tiling

Index = Int32[Array, ""]

# A copy into shared memory must start on a multiple of 128 bytes.
_LEAST_SCALES = 32


class Operands(NamedTuple):
    """Arrays outside the kernel, and references to global memory inside it."""

    x: Any
    """[rows, in]: the tiles one after another, or a single tile that stands for them all."""
    x_scales: Any | None
    """[in / depth, rows], if x is FP8."""
    weights: tuple[Weight, ...]
    """One stack [experts, out, in], or those of the gate and the up matrix."""
    experts: Any | None
    """[tiles], or None if every tile takes expert 0."""

    @property
    def features(self) -> int:
        return self.weights[0].shape[1]

    @property
    def values(self) -> list[Any]:
        return [weight.values if isinstance(weight, QuantizedWeight) else weight for weight in self.weights]

    def tiles(self, tiling: Tiling) -> int:
        return self.x.shape[0] // tiling.tokens if self.experts is None else self.experts.shape[0]

    def steps(self, tiling: Tiling) -> int:
        """In each item."""
        return self.x.shape[1] // (tiling.depth * tiling.splits)


class Item(NamedTuple):
    tile: Index
    expert: Index
    first_slab: Index
    split: Index


class Ring(NamedTuple):
    x: Ref
    x_scales: Ref | None
    slabs: Ref
    filled: Ref
    freed: Ref

    @classmethod
    def allocate(cls, operands: Operands, tiling: Tiling) -> Self:
        stages, values, fp8 = tiling.stages, operands.values[0], operands.x_scales is not None
        slabs = len(operands.weights) * CONSUMERS * tiling.slabs
        stored_depth = tiling.depth * values.shape[2] // operands.x.shape[1]
        return cls(
            x=plgpu.SMEM((stages, tiling.tokens, tiling.depth), operands.x.dtype),
            x_scales=plgpu.SMEM((stages, max(tiling.tokens, _LEAST_SCALES)), jnp.float32) if fp8 else None,
            slabs=plgpu.SMEM((stages, slabs, SLAB, stored_depth), values.dtype),
            filled=plgpu.Barrier(num_arrivals=slabs + 1 + fp8, num_barriers=stages),
            freed=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=stages),
        )

    def slab(self, stage: Index, matrix: int, index: Index | int, tiling: Tiling) -> Ref:
        return self.slabs.at[stage, matrix * CONSUMERS * tiling.slabs + index]


def first_row(item: Item, index: Index | int, features: int) -> Index:
    """Of one of an item's slabs. Past the matrix's edge the last slab is repeated, and its result dropped."""
    return jnp.minimum(item.first_slab + index, features // SLAB - 1) * SLAB


def for_each_item(operands: Operands, tiling: Tiling, visit: Callable[[Item, Index], None]) -> Index:
    """Call `visit(item, steps so far)` on those of this block's items that have an expert, and count the steps."""
    tiles, band, block = operands.tiles(tiling), tiling.band, lax.axis_index("block")
    slabs = CONSUMERS * tiling.slabs
    parts = pl.cdiv(operands.features, slabs * SLAB) * tiling.splits
    total = pl.cdiv(tiles, band) * band * parts

    def turn(index: Index, done: Index) -> Index:
        position = block + index * tiling.blocks
        tile = lax.div(position, band * parts) * band + lax.rem(position, band)
        part = lax.rem(lax.div(position, band), parts)
        expert = jnp.int32(0) if operands.experts is None else operands.experts[jnp.minimum(tile, tiles - 1)]
        live = (tile < tiles) & (expert >= 0) & (expert < operands.weights[0].shape[0])
        item = Item(tile, expert, lax.div(part, tiling.splits) * slabs, lax.rem(part, tiling.splits))
        pl.when(live)(lambda: visit(item, done))
        return done + jnp.where(live, operands.steps(tiling), 0)

    return lax.fori_loop(0, lax.div(total - block + tiling.blocks - 1, tiling.blocks), turn, jnp.int32(0))


def produce(operands: Operands, ring: Ring, tiling: Tiling) -> None:
    """Keep the ring full. It runs on into the next item while the consumers are still storing the last."""
    steps, stored_depth = operands.steps(tiling), ring.slabs.shape[-1]

    def load(item: Item, done: Index) -> None:
        tokens = pl.ds(item.tile * tiling.tokens if operands.x.shape[0] > tiling.tokens else 0, tiling.tokens)

        @pl.loop(0, steps)
        def _(step: Index) -> None:
            stage, part = lax.rem(done + step, tiling.stages), item.split * steps + step
            pl.when(done + step >= tiling.stages)(lambda: plgpu.barrier_wait(ring.freed.at[stage]))

            def copy(source: Ref, destination: Ref) -> None:
                plgpu.copy_gmem_to_smem(source, destination, ring.filled.at[stage])

            for matrix, values in enumerate(operands.values):
                for index in range(CONSUMERS * tiling.slabs):
                    rows = pl.ds(first_row(item, index, operands.features), SLAB)
                    source = values.at[item.expert, rows, pl.ds(part * stored_depth, stored_depth)]
                    copy(source, ring.slab(stage, matrix, index, tiling))
            copy(operands.x.at[tokens, pl.ds(part * tiling.depth, tiling.depth)], ring.x.at[stage])
            if operands.x_scales is not None and ring.x_scales is not None:
                copy(operands.x_scales.at[part, tokens], ring.x_scales.at[stage, pl.ds(0, tiling.tokens)])

    done = for_each_item(operands, tiling, load)
    # Every phase of a barrier must be waited for, and each stage that was used has one left.
    pl.loop(0, jnp.minimum(done, tiling.stages))(lambda stage: plgpu.barrier_wait(ring.freed.at[stage]))
