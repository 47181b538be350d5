"""Every tile size of the matmul kernel."""

import dataclasses
import math
from typing import NamedTuple

from pallas_kernels import dispatch
from pallas_kernels.common.tuning import tunable
from pallas_kernels.matmul.quantized import AdaptedWeight, QuantizedWeight, Weight, activation_group, format_of

SLAB = 64  # rows of a weight in one wgmma
CHUNK = 64  # columns of a slab that are dequantized at once
CONSUMERS = 2  # warpgroups of a block that multiply

_REDUCTION_BYTES = 3 * 1024  # for the peaks of FP8 activations


class Tiling(NamedTuple):
    """How one product is cut into items, each of which is one tile of tokens times some slabs of its expert."""

    tokens: int  # in a tile
    slabs: int  # of each matrix, for each consumer
    depth: int  # columns in a step
    splits: int  # items that share the columns between them
    stages: int  # steps in shared memory at once
    band: int  # tiles that take turns, so that items which run together find both operands in L2
    blocks: int


@dataclasses.dataclass
class Tiles:
    most_tokens: int = tunable(128, among=(64, 128), timed_by="matmul prefill")
    # Coprime with the SMs of every Hopper GPU (78, 114 and 132), or blocks would idle.
    band: int = tunable(7, among=(1, 5, 7, 17), timed_by="matmul prefill")
    row_bytes: int = tunable(256, among=(128, 256), timed_by="matmul decode")  # of a weight, in a small tile's step
    int4_columns: int = tunable(256, among=(128, 256), timed_by="matmul decode")  # in a small tile's step
    most_stages: int = tunable(8, among=(2, 4, 8), timed_by="matmul decode")
    least_split: int = tunable(512, among=(256, 512, 1024), timed_by="matmul decode")  # columns

    least_tokens: int = 8
    small_tokens: int = 32  # up to here a product waits for memory, not for the tensor cores
    unsplit_columns: int = 2048
    shared_bytes: int = 226 * 1024
    ranked_together: int = 256  # choices that are compared pair by pair
    sorted_choices: int = 1024  # up to here one kernel routes and gathers
    gathered_rows: int = 16  # in one block of the gather
    gathered_bytes: int = 32 * 1024  # in its registers at once

    def tokens(self, expected: int) -> int:
        """The smallest tile that holds this many tokens, or else the largest."""
        return min(self.most_tokens, max(self.least_tokens, 1 << (expected - 1).bit_length()))

    def gathered_together(self, row_bytes: int) -> int:
        return next((rows for rows in (8, 4, 2) if rows * row_bytes <= self.gathered_bytes), 1)

    def tiling(
        self, weight: Weight, matrices: int, tokens: int, tiles: int, busy: int, fp8: bool, narrow: bool = False
    ) -> Tiling:
        """For one or two matrices like `weight`, and `tiles` tiles of which `busy` are expected to have an expert.

        A result that is `narrow`ed to 16 bits in the kernel needs each item to sum all the columns.
        """
        assert not isinstance(weight, AdaptedWeight), "adapted weights take the XLA path"
        features, columns = weight.shape[-2:]
        values = weight.values if isinstance(weight, QuantizedWeight) else weight
        weight_bytes = values.dtype.itemsize * values.shape[-1] / columns
        small = tokens <= self.small_tokens
        if format_of(weight) == "int4":
            deepest = self.int4_columns if small else 128
        else:  # 4-bit floats wait for their dequantizing and not for memory, so deeper steps would only add code.
            deepest = (self.row_bytes if small and weight_bytes >= 1 else 128) // values.dtype.itemsize
        depth = activation_group(weight) if fp8 else math.gcd(columns, deepest)

        def items(slabs: int) -> int:
            return math.ceil(features / (CONSUMERS * slabs * SLAB))

        # Two slabs halve the traffic in x, and one makes twice the items.
        pairs = matrices == 1 and not small and features % (CONSUMERS * 2 * SLAB) == 0
        slabs = 2 if pairs and busy * items(2) >= dispatch.multiprocessors() else 1
        # Partial sums cost most in large tiles, and before an activation, which they push out of the kernel.
        splits = self._splits(busy * items(slabs), columns, depth, slack=1.2 if small and matrices == 1 else 1.5)
        slabs, splits = (1, 1) if narrow else (slabs, splits)

        x_bytes = tokens * depth + 4 * max(tokens, 32) if fp8 else 2 * tokens * depth
        stage = CONSUMERS * matrices * slabs * SLAB * depth * weight_bytes + x_bytes
        staged_output = (
            0
            if matrices == 1 and not narrow
            else CONSUMERS * tokens * SLAB * (1 if fp8 else 2) + fp8 * _REDUCTION_BYTES
        )
        stages = min(self.most_stages, int((self.shared_bytes - staged_output) // stage))
        blocks = min(dispatch.multiprocessors(), tiles * items(slabs) * splits)
        return Tiling(tokens, slabs, depth, splits, stages, 1 if small else min(self.band, tiles), blocks)

    def _splits(self, items: int, columns: int, depth: int, slack: float) -> int:
        """The fewest splits that leave the busiest SM within `slack` times the least work that it could have."""
        counts = [count for count in range(2, columns // self.least_split + 1) if columns // depth % count == 0]
        work = {count: math.ceil(items * count / dispatch.multiprocessors()) / count for count in (1, *counts)}
        return min(count for count in work if work[count] <= slack * min(work.values()))


TILES = Tiles()
