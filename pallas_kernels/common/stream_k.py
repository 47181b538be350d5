"""Stream-K scheduling: every job's pages are laid end to end, and each block of a kernel owns an equal stretch.

A block writes its result for a job to the slot `block + job`. One of the two grows at each change and neither falls, so
no slot is written twice. The schedule depends only on the lengths, so XLA computes it once for all layers.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

Scalar = Int32[Array, ""]


class StreamK(NamedTuple):
    edges: Int32[Array, " jobs+1"]
    """Where each job's pages begin."""
    stretch: Int32[Array, " 1"]
    """The pages that a block owns."""
    first_job: Int32[Array, " blocks"]
    stop_job: Int32[Array, " blocks"]

    @classmethod
    def build(cls, pages: Int32[Array, " jobs"], blocks: int, least: int) -> "StreamK":
        """Blocks are left idle rather than given a stretch of fewer than `least` pages."""
        edges = jnp.cumulative_sum(pages, include_initial=True)
        stretch = jnp.maximum(-(-edges[-1:] // blocks), least)
        starts = jnp.arange(blocks, dtype=jnp.int32)[:, None] * stretch
        first_job = jnp.sum(edges[1:] <= starts, axis=1, dtype=jnp.int32)
        stop_job = jnp.sum(edges[:-1] < jnp.minimum(starts + stretch, edges[-1]), axis=1, dtype=jnp.int32)
        return cls(edges, stretch, first_job, stop_job)

    def slots(self) -> tuple[Int32[Array, " jobs"], Int32[Array, " jobs"]]:
        """Each job's first slot, and how many it has."""
        starts, stops = self.edges[:-1], self.edges[1:]
        first_block, last_block = starts // self.stretch, (stops - 1) // self.stretch
        jobs = jnp.arange(len(starts), dtype=jnp.int32)
        return first_block + jobs, jnp.where(stops > starts, last_block - first_block + 1, 0)

    def walk(self, block: Scalar, visit: Callable[[Scalar, Scalar, Scalar], None]) -> None:
        """In a kernel: call `visit(job, first page, pages)` for each job that has pages in the block's stretch."""
        stretch = self.stretch[0]

        def step(job: Scalar, _: None) -> None:
            edge = self.edges[job]
            start, stop = jnp.maximum(block * stretch, edge), jnp.minimum((block + 1) * stretch, self.edges[job + 1])
            lax.cond(stop > start, lambda: visit(job, start - edge, stop - start), lambda: None)

        lax.fori_loop(self.first_job[block], self.stop_job[block], step, None)
