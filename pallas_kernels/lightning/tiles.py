"""Every tile size of the lightning op."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Tiles:
    xla_chunk: int = 64
    xla_min_segment: int = 256
    xla_max_segments: int = 8

    def xla_segment(self, tokens: int) -> int:
        """Tokens in a full segment of the XLA version."""
        return max(self.xla_min_segment, _round_up(tokens / self.xla_max_segments, self.xla_chunk))


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


TILES = Tiles()
