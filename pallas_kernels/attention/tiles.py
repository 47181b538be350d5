"""Every tile size of the attention kernels. A tile of keys or values is always one page of one head."""

import dataclasses

from pallas_kernels import dispatch
from pallas_kernels.common.tuning import tunable

HEAD_DIM = 128
MAX_GROUP = 16
MAX_COLUMNS = {2: 56, 1: 48}
"""The queries that one read of a page serves in verifying, by the bytes of a cached number. More would spill."""


@dataclasses.dataclass
class Tiles:
    # Pages in a decode block's shared memory. With one, two blocks share a multiprocessor and hide each other's waits.
    decode_stages: int = tunable(1, among=(1, 2, 3), timed_by="paged decode")
    # The fewest pages worth a block, which costs a partial result to write and to merge.
    decode_pages: int = tunable(2, among=(1, 2, 4), timed_by="paged decode")
    # The most partial results that the merge loads at once.
    merge_splits: int = tunable(32, among=(16, 32, 64), timed_by="paged decode")
    # Pages of 16 bits in a prefill block's shared memory.
    prefill_stages: int = tunable(3, among=(2, 3), timed_by="paged prefill")
    # The fewest pages worth a prefill block, where a context is split among several.
    prefill_pages: int = tunable(4, among=(2, 4, 8), timed_by="paged prefill")

    def prefill_splits(self, blocks: int, pages: int) -> int:
        """The parts into which contexts of up to `pages` are split, so that each multiprocessor has one block."""
        return max(1, min(dispatch.multiprocessors() // blocks, pages // self.prefill_pages))

    def decode_blocks(self, itemsize: int) -> int:
        """Decode blocks that fit in a multiprocessor, for a cache with numbers of this many bytes."""
        kibibytes = 32 * itemsize * self.decode_stages + (32 if itemsize == 1 else 0) + 12
        return min(228 // kibibytes, 2)  # The registers allow no more.

    def prefill_ring(self, itemsize: int) -> int:
        """An FP8 cache has room for only two stages beside the page as it was loaded."""
        return 2 if itemsize == 1 else self.prefill_stages


TILES = Tiles()
