"""Every tile size of the lightning op."""

import dataclasses
import math

from pallas_kernels import dispatch
from pallas_kernels.common.tuning import tunable


@dataclasses.dataclass
class Tiles:
    head_dim: int = 128
    chunk: int = 64  # tokens in a step of the prefill kernels
    columns: int = 64  # of the state, in one prefill block
    stages: int = 2  # chunks in shared memory at once
    state_stages: int = 4  # the same where only states are built, whose steps are short
    resident: int = 2  # prefill blocks that fit on one SM

    # The blocks for each SM that a lone sequence is cut into. A second hides the waits of the first, but each cut
    # costs a state in memory, and the k and v before the last cut are read twice.
    blocks_per_sm: int = tunable(1, among=(1, 2), timed_by="lightning prefill")
    # A state is as many bytes as the k and v of 128 tokens.
    min_segment: int = tunable(256, among=(128, 256, 512), timed_by="lightning prefill")
    decode_columns: int = tunable(64, among=(32, 64), timed_by="lightning decode")  # of the state, in one block

    xla_chunk: int = 64
    xla_segments: int = 8
    xla_min_segment: int = 256

    @property
    def parts(self) -> int:
        """The prefill blocks that share one head of one segment."""
        return self.head_dim // self.columns

    def lanes(self, heads: int) -> int:
        """How many segments the GPU has room to run side by side."""
        return self._side_by_side(self.resident, heads)

    def segment(self, tokens: int, heads: int) -> int:
        """Tokens in a full segment of the kernels."""
        return max(self.min_segment, _round_up(tokens / self._side_by_side(self.blocks_per_sm, heads), self.chunk))

    def xla_segment(self, tokens: int) -> int:
        """Tokens in a full segment of the XLA version."""
        return max(self.xla_min_segment, _round_up(tokens / self.xla_segments, self.xla_chunk))

    def _side_by_side(self, blocks_per_sm: int, heads: int) -> int:
        return max(1, blocks_per_sm * dispatch.multiprocessors() // (heads * self.parts))


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


TILES = Tiles()
