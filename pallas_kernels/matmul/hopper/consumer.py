"""What a consumer warpgroup does with an item. A product is [slab, tokens], the transpose of what is stored."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.matmul.dense import SwiGLU
from pallas_kernels.matmul.hopper.ring import Index, Item, Operands, Ring, first_row, for_each_item
from pallas_kernels.matmul.hopper.widening import load_scales, widen
from pallas_kernels.matmul.quantized import QuantizedWeight
from pallas_kernels.matmul.tiles import CHUNK, SLAB, Tiling
from pallas_kernels.mosaic import WGMMA, Ref, product, zeros

Product = Float32[Array, "slab tokens"]


@dataclasses.dataclass(frozen=True)
class Consumer:
    operands: Operands
    ring: Ring
    tiling: Tiling
    index: Index
    staging: Ref | None
    """[tokens, slab], for 16-bit neurons on their way out."""
    detour: Ref | None
    """[slab, chunk], for an interpreter that cannot multiply from registers."""

    def run(self, out: Ref, activation: SwiGLU | None) -> None:
        def visit(item: Item, done: Index) -> None:
            multiply = self._multiply if self.operands.x_scales is None else self._multiply_fp8
            products = multiply(item, done)
            if activation:
                self._store(out, item, self.index, activation(*products))
                return
            for (matrix, slab), values in zip(self._slabs(), products, strict=True):
                self._store(out.at[item.split, matrix], item, slab, values)

        for_each_item(self.operands, self.tiling, visit)
        if self.staging is not None:
            plgpu.wait_smem_to_gmem(0)

    def _slabs(self) -> list[tuple[int, Index]]:
        """The matrix of each of this consumer's slabs, and its place among the item's slabs of that matrix."""
        count, matrices = self.tiling.slabs, len(self.operands.weights)
        return [(matrix, self.index * count + offset) for matrix in range(matrices) for offset in range(count)]

    def _await(self, item: Item, done: Index, step: Index) -> tuple[Index, list[tuple[Ref, list[Array]]]]:
        """A step's stage, and its slabs with their scales. Those are asked for first, to arrive during the wait."""
        tiling, slabs = self.tiling, []
        stage = lax.rem(done + step, tiling.stages)
        column = (item.split * self.operands.steps(tiling) + step) * tiling.depth
        for matrix, slab in self._slabs():
            weight, row = self.operands.weights[matrix], first_row(item, slab, self.operands.features)
            scales = (
                load_scales(weight, item.expert, row, column, tiling.depth)
                if isinstance(weight, QuantizedWeight)
                else []
            )
            slabs.append((self.ring.slab(stage, matrix, slab, tiling), scales))
        plgpu.barrier_wait(self.ring.filled.at[stage])
        return stage, slabs

    def _multiply(self, item: Item, done: Index) -> list[Product]:
        """16-bit tokens. Each chunk is widened while the one before it is being multiplied."""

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
                        plgpu.wgmma(accumulator, self._operand(widen(slab, chunk, scales, x.dtype)), columns)
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(self.ring.freed.at[stage])

            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(accumulate, *(plgpu.ACC((SLAB, self.tiling.tokens), jnp.float32) for _ in self._slabs()))

    def _multiply_fp8(self, item: Item, done: Index) -> list[Product]:
        """FP8 tokens. Each step's product is scaled and added in float32, which the tensor cores' own sums fall short of."""
        shape, x_scales = (SLAB, self.tiling.tokens), self.ring.x_scales
        assert x_scales is not None

        def add(step: Index, totals: list[Product]) -> list[Product]:
            stage, slabs = self._await(item, done, step)
            sums = []
            for total, (slab, (scale,)) in zip(totals, slabs, strict=True):
                part = product(slab, self.ring.x.at[stage].transpose((1, 0)))
                scales = plgpu.load(x_scales.at[stage, pl.ds(0, shape[1])], layout=WGMMA.reduce(0))
                sums.append(total + part * lax.broadcast_in_dim(scales * scale, shape, (1,)))
            plgpu.barrier_arrive(self.ring.freed.at[stage])
            return sums

        return lax.fori_loop(0, self.operands.steps(self.tiling), add, [zeros(shape) for _ in self._slabs()])

    def _operand(self, values: Float[Array, "slab chunk"]) -> Float[Array, "slab chunk"] | Ref:
        if self.detour is None:
            return values
        plgpu.wgmma_wait(0)
        self.detour[...] = values
        plgpu.commit_smem()
        return self.detour

    def _store(self, out: Ref, item: Item, slab: Index, values: Product) -> None:
        first, tokens = (item.first_slab + slab) * SLAB, self.tiling.tokens

        @pl.when(first < self.operands.features)
        def _() -> None:
            destination = out.at[pl.ds(item.tile * tokens, tokens), pl.ds(first, SLAB)]
            transposed = plgpu.layout_cast(values.astype(out.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            if self.staging is None:
                destination.transpose((1, 0))[...] = transposed
                return
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self.staging.transpose((1, 0))[...] = transposed
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(self.staging, destination)
