"""How a consumer's results leave the block. It holds them as [slab, tokens], and they are stored as [tokens, slab]."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from pallas_kernels.common.mosaic import WGMMA, Ref, store_small
from pallas_kernels.matmul.hopper.ring import Index
from pallas_kernels.matmul.quantized import FP8_MAX, LEAST_PEAK
from pallas_kernels.matmul.tiles import CONSUMERS, SLAB

Product = Float32[Array, "slab tokens"]


def store_transposed(destination: Ref, values: Product) -> None:
    """In float32 a row of threads fills a 32-byte sector, so global memory can be written straight from registers."""
    swapped = plgpu.layout_cast(values, plgpu.Layout.WGMMA_TRANSPOSED)
    destination.transpose((1, 0))[...] = swapped.astype(destination.dtype)


class Outlet(NamedTuple):
    """Shared memory for activations, which are too narrow to be written from registers."""

    staging: Ref
    peaks: Ref = None
    """This and `turns` are only there for FP8."""
    turns: Ref = None

    @classmethod
    def allocate(cls, tokens: int, dtype: DTypeLike) -> Self:
        staging = plgpu.SMEM((CONSUMERS, tokens, SLAB), dtype)
        if dtype != jnp.float8_e4m3fn:
            return cls(staging)
        return cls(staging, plgpu.SMEM((CONSUMERS, tokens), jnp.float32), plgpu.Barrier(num_barriers=CONSUMERS))

    def send(self, consumer: Index, destination: Ref, activations: Product) -> None:
        """Start a copy, which the caller must wait for before the kernel ends."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        store_transposed(self.staging.at[consumer], activations)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(self.staging.at[consumer], destination)

    def scale_for_fp8(self, consumer: Index, destination: Ref, activations: Product) -> Product:
        """`quantize_activations` but for the cast, over both consumers' slabs. The scales go to `destination`.

        The two take turns, first 0 and then 1, because Mosaic gives all warpgroups the same scratch for a reduction
        across warps. Each reads the other's peaks before it lets the other go on to write new ones.
        """
        peaks, turns = self.peaks, self.turns
        pl.when(consumer == 1)(lambda: plgpu.barrier_wait(turns.at[0]))
        peaks[consumer] = jnp.abs(activations).max(0)

        @pl.when(consumer == 0)
        def _() -> None:
            plgpu.barrier_arrive(turns.at[0])
            plgpu.barrier_wait(turns.at[1])

        first, second = (plgpu.load(peaks.at[index], layout=WGMMA.reduce(0)) for index in range(CONSUMERS))
        scales = jnp.maximum(jnp.maximum(first, second), LEAST_PEAK) * (1 / FP8_MAX)

        @pl.when(consumer == 1)
        def _() -> None:
            plgpu.barrier_arrive(turns.at[1])
            store_small(destination, scales)

        return jnp.clip(activations * lax.broadcast_in_dim(1 / scales, activations.shape, (1,)), -FP8_MAX, FP8_MAX)
