"""Every tile size of the lightning op."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Tiles:
    # A segment costs a state in memory, which is as many bytes as the k and v of 128 tokens.
    min_segment: int = 256

    xla_chunk: int = 64
    xla_segments: int = 8

    head_dim: int = 128
    chunk: int = 64  # tokens in a step of the prefill kernels
    columns: int = 64  # of the state, in one prefill block
    stages: int = 2  # chunks in shared memory at once
    resident_blocks: int = 2 * 132  # two prefill blocks fit on each of an H100's SMs
    decode_rows: int = 64  # of the state, in one copy of the decode kernel

    def lanes(self, heads: int) -> int:
        """How many segments the prefill kernel must run side by side to fill the GPU."""
        return max(1, self.resident_blocks // (heads * self.head_dim // self.columns))

    def segment(self, tokens: int, heads: int) -> int:
        """Tokens in a full segment of the kernels."""
        return max(self.min_segment, _round_up(tokens / self.lanes(heads), self.chunk))

    def xla_segment(self, tokens: int) -> int:
        """Tokens in a full segment of the XLA version."""
        return max(self.min_segment, _round_up(tokens / self.xla_segments, self.xla_chunk))


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


TILES = Tiles()
