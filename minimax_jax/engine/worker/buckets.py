"""The few shapes that steps are padded to, each of which is one compiled program."""

from typing import NamedTuple

SMALLEST_PREFILL = 32
# A prefill bucket has a row for this many tokens. More rows would mostly be padding that still pays for the LM head.
TOKENS_PER_ROW = 16


class Bucket(NamedTuple):
    tokens: int
    rows: int
    decode: bool


def make_buckets(max_num_seqs: int, max_num_batched_tokens: int) -> list[Bucket]:
    """Decode buckets, then prefill buckets, each in rising order."""
    decode = [Bucket(rows, rows, True) for rows in _sizes(1, max_num_seqs)]
    # A size that is half of the next saves too little at this end to be worth its program.
    smallest = SMALLEST_PREFILL if max_num_batched_tokens > 2 * SMALLEST_PREFILL else max_num_batched_tokens
    prefill = [
        Bucket(tokens, min(max(tokens // TOKENS_PER_ROW, 1), max_num_seqs), False)
        for tokens in _sizes(smallest, max_num_batched_tokens)
    ]
    return decode + prefill


def smallest_bucket(buckets: list[Bucket], tokens: int, rows: int, *, decode: bool) -> Bucket:
    return next(each for each in buckets if each.decode == decode and each.tokens >= tokens and each.rows >= rows)


def _sizes(smallest: int, largest: int) -> list[int]:
    """Small steps are bound by reading the weights, so their padding is cheap and their sizes can be further apart."""
    sizes, size = [], smallest
    while size < largest:
        sizes.append(size)
        size *= 4 if size < 16 * smallest else 2
    return [*sizes, largest]
