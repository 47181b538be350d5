"""What a consumer warpgroup does with an item."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.common.mosaic import WGMMA, Ref, product, zeros
from pallas_kernels.matmul.hopper.dequantize import Group, dequantize, load_groups
from pallas_kernels.matmul.hopper.outlet import Outlet, Product, store_transposed
from pallas_kernels.matmul.hopper.ring import Index, Item, Operands, Ring, first_row, for_each_item
from pallas_kernels.matmul.quantized import QuantizedWeight
from pallas_kernels.matmul.tiles import CHUNK, CONSUMERS, SLAB, Tiling

Activation = Callable[..., Product]
"""Takes an item's product with each matrix."""


@dataclasses.dataclass(frozen=True)
class Consumer:
    operands: Operands
    ring: Ring
    tiling: Tiling
    index: Index
    detour: Ref | None
    """[consumers, slab, chunk], for an interpreter that cannot multiply from registers."""

    def write_products(self, out: Ref) -> None:
        def visit(item: Item, done: Index) -> None:
            for (matrix, slab), values in zip(self._slabs(), self._multiply(item, done), strict=True):
                self._write(store_transposed, out.at[item.split, matrix], item, slab, values)

        for_each_item(self.operands, self.tiling, visit)

    def write_activations(
        self, activation: Activation, outlet: Outlet, out: Ref, out_scales: Ref | None = None
    ) -> None:
        def visit(item: Item, done: Index) -> None:
            activations = activation(*self._multiply(item, done))
            if out_scales is not None:
                scales = out_scales.at[lax.div(item.first_slab, CONSUMERS), self._rows(item)]
                activations = outlet.scale_for_fp8(self.index, scales, activations)
            self._write(functools.partial(outlet.send, self.index), out, item, self.index, activations)

        for_each_item(self.operands, self.tiling, visit)
        plgpu.wait_smem_to_gmem(0)

    def _slabs(self) -> list[tuple[int, Index]]:
        """The matrix of each of this consumer's slabs, and its place among the item's slabs of that matrix."""
        count, matrices = self.tiling.slabs, len(self.operands.weights)
        return [(matrix, self.index * count + offset) for matrix in range(matrices) for offset in range(count)]

    def _rows(self, item: Item) -> pl.Slice:
        return pl.ds(item.tile * self.tiling.tokens, self.tiling.tokens)

    def _write(self, store: Callable[[Ref, Product], None], out: Ref, item: Item, slab: Index, values: Product) -> None:
        first, features = (item.first_slab + slab) * SLAB, self.operands.features
        inside = features % (CONSUMERS * self.tiling.slabs * SLAB) == 0 or first < features
        pl.when(inside)(lambda: store(out.at[self._rows(item), pl.ds(first, SLAB)], values))

    def _multiply(self, item: Item, done: Index) -> list[Product]:
        return self._multiply_16_bit(item, done) if self.operands.x_scales is None else self._multiply_fp8(item, done)

    def _await(self, item: Item, done: Index, step: Index) -> tuple[Index, list[tuple[Ref, list[Group]]]]:
        """A step's stage, and its slabs with their scales. Those are asked for first, to arrive during the wait."""
        tiling, slabs = self.tiling, []
        stage = lax.rem(done + step, tiling.stages)
        column = (item.split * self.operands.steps(tiling) + step) * tiling.depth
        for matrix, slab in self._slabs():
            weight, scales = self.operands.weights[matrix], []
            if isinstance(weight, QuantizedWeight):
                row = first_row(item, slab, self.operands.features)
                scales = load_groups(weight, item.expert, row, column, tiling.depth)
            slabs.append((self.ring.slab(stage, matrix, slab, tiling), scales))
        plgpu.barrier_wait(self.ring.filled.at[stage])
        return stage, slabs

    def _free(self, stage: Index) -> None:
        if isinstance(self.operands.weights[0], QuantizedWeight):
            plgpu.commit_smem()  # Threads have read this stage, and only this orders their reads before the next copy.
        plgpu.barrier_arrive(self.ring.freed.at[stage])

    def _multiply_16_bit(self, item: Item, done: Index) -> list[Product]:
        """Each chunk is dequantized while the one before it is being multiplied."""

        def accumulate(*accumulators: Ref) -> list[Product]:
            @pl.loop(0, self.operands.steps(self.tiling))
            def _(step: Index) -> None:
                stage, slabs = self._await(item, done, step)
                x = self.ring.x.at[stage]
                for accumulator, (slab, scales) in zip(accumulators, slabs, strict=True):
                    if not scales:
                        plgpu.wgmma(accumulator, slab, x.transpose((1, 0)))
                        continue
                    for chunk in range(self.tiling.depth // CHUNK):
                        columns = x.at[:, pl.ds(chunk * CHUNK, CHUNK)].transpose((1, 0))
                        plgpu.wgmma(accumulator, self._operand(dequantize(slab, chunk, scales, x.dtype)), columns)
                plgpu.wgmma_wait(0)
                self._free(stage)

            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(accumulate, *(plgpu.ACC((SLAB, self.tiling.tokens), jnp.float32) for _ in self._slabs()))

    def _multiply_fp8(self, item: Item, done: Index) -> list[Product]:
        """Each step has its own scales, so its product is added in float32 outside the tensor cores."""
        shape, x_scales = (SLAB, self.tiling.tokens), self.ring.x_scales
        assert x_scales is not None

        def add(step: Index, totals: list[Product]) -> list[Product]:
            stage, slabs = self._await(item, done, step)
            sums = []
            for total, (slab, ((scale, _),)) in zip(totals, slabs, strict=True):
                part = product(slab, self.ring.x.at[stage].transpose((1, 0)))
                scales = plgpu.load(x_scales.at[stage, pl.ds(0, shape[1])], layout=WGMMA.reduce(0)) * scale
                # Unless this sum is finished before the next product starts, the two do not fit in registers.
                sums.append(lax.optimization_barrier(total + part * lax.broadcast_in_dim(scales, shape, (1,))))
            self._free(stage)
            return sums

        return lax.fori_loop(0, self.operands.steps(self.tiling), add, [zeros(shape) for _ in self._slabs()])

    def _operand(self, values: Float[Array, "slab chunk"]) -> Float[Array, "slab chunk"] | Ref:
        if self.detour is None:
            return values
        plgpu.wgmma_wait(0)
        self.detour[self.index] = values
        plgpu.commit_smem()
        return self.detour.at[self.index]
