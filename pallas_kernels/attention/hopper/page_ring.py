"""How a prefill block's loading warpgroup hands pages to the two that multiply.

Keys and values each pass through a ring of 16-bit tiles. Step n of the block uses tile `n % stages` of both.
A 16-bit page is copied straight into its tile. An FP8 page lands in a tile of its own, and the loader dequantizes it.

Why it is safe: the loader writes a tile only after `free`, where both readers arrive once their product has been
awaited. Readers wait for `ready`, which the copy completes, or the loader after `commit_smem`. So a tile's two barriers
alternate, and neither can gain a phase. That commit also parts the loader's reads of an FP8 tile from its next copy.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.attention.hopper.page import PAGE, Scalar, clear_tail, dequantize, fetch
from pallas_kernels.attention.pages import PAGE_SIZE, KVPages
from pallas_kernels.common.mosaic import Ref

READERS = 2


class Ring(NamedTuple):
    """Types for `plgpu.kernel`, which turns them into references."""

    tiles: Any
    ready: Any
    free: Any
    landed: Any = None
    """Completed by the copy of a page that the loader must rewrite before it is ready."""
    narrow: Any = None
    scales: Any = None

    @classmethod
    def direct(cls, tiles: Any) -> "Ring":
        """For pages that are all copied straight into their tiles."""
        stages = tiles.shape[0]
        return cls(tiles, plgpu.Barrier(num_barriers=stages), plgpu.Barrier(num_arrivals=READERS, num_barriers=stages))

    @classmethod
    def build(cls, dtype: DTypeLike, cache: KVPages, stages: int) -> "Ring":
        scaled = cache.key_scales is not None
        return cls.direct(plgpu.SMEM((stages, *PAGE), dtype))._replace(
            landed=plgpu.Barrier(num_arrivals=1 + scaled),
            narrow=plgpu.SMEM(PAGE, cache.dtype) if scaled else None,
            scales=plgpu.SMEM((PAGE_SIZE,), jnp.float32) if scaled else None,
        )

    def stage(self, step: Scalar) -> Scalar:
        return lax.rem(step, self.tiles.shape[0])

    def open(self) -> None:
        """A reader's first act: every tile starts free."""
        for stage in range(self.tiles.shape[0]):
            plgpu.barrier_arrive(self.free.at[stage])

    def take(self, step: Scalar) -> Ref:
        plgpu.barrier_wait(self.ready.at[self.stage(step)])
        return self.tiles.at[self.stage(step)]

    def release(self, step: Scalar) -> None:
        plgpu.barrier_arrive(self.free.at[self.stage(step)])

    def close(self) -> None:
        """The loader's last act, which leaves no phase unobserved."""
        for stage in range(self.tiles.shape[0]):
            plgpu.barrier_wait(self.free.at[stage])


def load_pages(
    cache: KVPages, head: Scalar, page_at: Callable[[Scalar], Scalar], end: Scalar, first_step: Scalar, *rings: Ring
) -> None:
    """Feed the rings of keys and of values with a sequence's positions below `end`, of which there is at least one."""
    keys, values = rings
    count = pl.cdiv(end, PAGE_SIZE)
    key_pages: Ref = cache.keys
    value_pages: Ref = cache.values

    def index(place: Scalar) -> tuple[Scalar, Scalar]:
        return jnp.clip(page_at(jnp.minimum(place, count - 1)), 0, cache.keys.shape[0] - 1), head

    def pass_on(ring: Ring, stage: Scalar) -> None:
        plgpu.commit_smem()
        plgpu.barrier_arrive(ring.ready.at[stage])

    def copy(place: Scalar) -> None:
        page, stage, live = index(place), keys.stage(first_step + place), end - place * PAGE_SIZE
        plgpu.barrier_wait(keys.free.at[stage])
        plgpu.copy_gmem_to_smem(key_pages.at[page], keys.tiles.at[stage], keys.ready.at[stage])
        plgpu.barrier_wait(values.free.at[stage])

        @pl.when(live >= PAGE_SIZE)
        def _() -> None:
            plgpu.copy_gmem_to_smem(value_pages.at[page], values.tiles.at[stage], values.ready.at[stage])

        @pl.when(live < PAGE_SIZE)
        def _() -> None:
            plgpu.copy_gmem_to_smem(value_pages.at[page], values.tiles.at[stage], values.landed)
            plgpu.barrier_wait(values.landed)
            clear_tail(values.tiles.at[stage], live)
            pass_on(values, stage)

    def fetch_narrow(ring: Ring, page: tuple[Scalar, Scalar]) -> None:
        source = (cache.keys, cache.key_scales) if ring is keys else (cache.values, cache.value_scales)
        fetch(*source, page, ring.narrow, ring.scales, ring.landed)

    def convert(place: Scalar) -> None:
        following, stage, live = index(place + 1), keys.stage(first_step + place), end - place * PAGE_SIZE
        for ring in rings:
            plgpu.barrier_wait(ring.landed)
            plgpu.barrier_wait(ring.free.at[stage])
            dequantize(ring.narrow, ring.scales, ring.tiles.at[stage])
            if ring is values:
                clear_tail(ring.tiles.at[stage], live)
            pass_on(ring, stage)
            pl.when(place + 1 < count)(functools.partial(fetch_narrow, ring, following))

    if cache.key_scales is None:
        pl.loop(0, count)(copy)
    else:
        for ring in rings:
            fetch_narrow(ring, index(jnp.int32(0)))
        pl.loop(0, count)(convert)
