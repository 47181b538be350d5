"""The few shapes that steps are padded to, each of which is one compiled program."""

from typing import NamedTuple

from minimax_jax.model.sharding import AnyMesh
from pallas_kernels.dispatch import is_host

# The smallest decode step and the smallest mixed one. A GPU's small steps are bound by reading the weights, and its
# kernels take 8 and 128 tokens at least, so padding to those costs it nothing. A CPU pays for every row.
_SMALLEST_ON_A_CPU, _SMALLEST_ON_A_GPU = (1, 32), (8, 128)
# By whether it is on a CPU. Past this many tokens, a step's time grows with them, and drafts no longer pay.
_MOST_VERIFIED = {True: 64, False: 256}


class Bucket(NamedTuple):
    tokens: int
    rows: int
    decode: bool
    """Whether every row has one token, and any drafts. Otherwise the step is mixed, and a row may have any number."""

    @property
    def width(self) -> int:
        """The tokens that may be sampled for each row."""
        return self.tokens // self.rows if self.decode else 1


def make_buckets(max_num_seqs: int, max_num_batched_tokens: int, mesh: AnyMesh, draft_length: int = 0) -> list[Bucket]:
    """Decode buckets by width, then mixed ones, each rising. The last has room for prompts beside every sequence."""
    on_cpu, largest = is_host(mesh), max(max_num_batched_tokens, 2 * max_num_seqs)
    rows, tokens = _SMALLEST_ON_A_CPU if on_cpu else _SMALLEST_ON_A_GPU
    widths, most = [1, *(1 + length for length in draft_lengths(draft_length))], _MOST_VERIFIED[on_cpu]
    counts = _sizes(rows, max_num_seqs, on_cpu)
    decode = [
        Bucket(size * width, size, True) for width in widths for size in counts if width == 1 or size * width <= most
    ]
    # A size that is half of the next saves too little at this end to be worth its program.
    sizes = _sizes(tokens if largest > 2 * tokens else largest, largest, on_cpu)
    return decode + [Bucket(size, min(size // 2, max_num_seqs), False) for size in sizes]


def draft_lengths(longest: int) -> list[int]:
    """Those that have programs, in rising order."""
    return sorted({longest // 2, longest} - {0})


def smallest_bucket(buckets: list[Bucket], tokens: int, rows: int, *, decode: bool, width: int = 1) -> Bucket:
    return next(
        each
        for each in buckets
        if each.decode == decode and each.tokens >= tokens and each.rows >= rows and each.width >= width
    )


def _sizes(smallest: int, largest: int, on_cpu: bool) -> list[int]:
    sizes, size = [], smallest
    while size < largest:
        sizes.append(size)
        size *= 2 if on_cpu and size >= 16 * smallest else 4
    return [*sizes, largest]
