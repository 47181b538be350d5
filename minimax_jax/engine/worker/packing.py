"""From the chunks of a step to its two arrays, and back to named columns on the device.

Each array that is sent costs a transfer to every device, so all that a step needs to know of its rows travels in one.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32, UInt32

from minimax_jax.config.sampling import SamplingParams
from minimax_jax.engine.sampler import Options, Penalties
from minimax_jax.engine.sequence import Chunk, Sequence
from minimax_jax.engine.worker.buckets import Bucket
from pallas_kernels.attention import PAGE_SIZE

LATEST = -2
"""Stands for the token that a row sampled last, which the host may not have read yet."""
PLACEHOLDER = -3
"""Stands for a token whose embedding comes from the vision tower."""

Column = Int32[Array, " rows"]
Packed = Int32[Array, "rows columns"]


class Rows(NamedTuple):
    starts: Column
    lengths: Column
    context: Column
    """If the row's token is `LATEST`, the host knows only the least that this can be."""
    room: Column
    """The number of positions that the row may write."""
    pages: Column
    """The page of the last of them. It is the only entry of the page table that a step can add."""
    slots: Column
    sources: Column
    targets: Column
    """Where each lightning state comes from and goes to: the row's slot, or a snapshot."""
    scored: Column
    """Whether the hidden state of every token is needed, and not only of the last."""
    emits: Column

    penalized: Column
    key_high: UInt32[Array, " rows"]
    key_low: UInt32[Array, " rows"]
    min_length: Column
    """Of the sequence, before a stop token may follow it."""
    top_k: Column
    temperature: Float32[Array, " rows"]
    top_p: Float32[Array, " rows"]
    min_p: Float32[Array, " rows"]
    presence: Float32[Array, " rows"]
    frequency: Float32[Array, " rows"]
    repetition: Float32[Array, " rows"]

    @classmethod
    def unpack(cls, packed: Packed) -> Self:
        codes = _STEP.format + _SETTINGS.format
        return cls(*(lax.bitcast_convert_type(packed[:, at], _DTYPES[code]) for at, code in enumerate(codes)))

    def pack(self) -> Packed:
        return jnp.stack([lax.bitcast_convert_type(column, jnp.int32) for column in self], axis=1)

    def by_token(self, count: int) -> Self:
        """A row for each of `count` rows of logits. In verifying, each is as if its token were the last to be fed."""
        if (width := count // len(self.starts)) == 1:
            return self
        return type(self)(*(column.repeat(width) for column in self))._replace(lengths=jnp.arange(count) % width + 1)

    @property
    def options(self) -> Options:
        return Options(self.temperature, self.top_p, self.top_k, self.min_p)

    @property
    def penalties(self) -> Penalties:
        return Penalties(self.presence, self.frequency, self.repetition)


_DTYPES = {"i": jnp.int32, "I": jnp.uint32, "f": jnp.float32}
_STEP, _SETTINGS = struct.Struct("i" * 10), struct.Struct("iIIiiffffff")
COLUMNS = len(Rows._fields)


def settings(sequence: Sequence) -> bytes:
    """The columns that are the same at every step."""
    return _pack_settings(sequence.params, *sequence.key.tolist(), sequence.prompt_length + sequence.params.min_tokens)


def _pack_settings(p: SamplingParams, *key_and_min_length: int) -> bytes:
    penalties = p.presence_penalty, p.frequency_penalty, p.repetition_penalty
    return _SETTINGS.pack(
        has_penalty(p), *key_and_min_length, int(p.top_k), p.temperature, p.top_p, p.min_p, *penalties
    )


def locate(chunks: list[Chunk], bucket: Bucket) -> Iterator[tuple[Chunk, int, int]]:
    """Each chunk with its row and its first token, among all groups'. A group's chunks come together."""
    group = row = offset = 0
    for chunk in chunks:
        if chunk.sequence.group != group:
            group = chunk.sequence.group
            row, offset = group * bucket.rows, group * bucket.tokens
        yield chunk, row, offset
        row, offset = row + 1, offset + max(chunk.end - chunk.start, bucket.width)


def pack(
    chunks: list[Chunk], bucket: Bucket, by_slot: dict[tuple[int, int], bytes], groups: int = 1
) -> tuple[Int32[np.ndarray, " groups*tokens"], Int32[np.ndarray, "groups*rows columns"]]:
    """A whole bucket for each group. `by_slot` has each sequence's `settings`, by its group and its slot."""
    tokens: list[int] = []
    rows: list[bytes] = []
    for own in among_groups(chunks, groups):
        tokens += _pack_group(own, bucket, by_slot, rows)
    return np.array(tokens, np.int32), np.frombuffer(b"".join(rows), np.int32).reshape(-1, COLUMNS)


def among_groups(chunks: list[Chunk], groups: int) -> list[list[Chunk]]:
    return [[chunk for chunk in chunks if chunk.sequence.group == group] for group in range(groups)]


def _pack_group(
    chunks: list[Chunk], bucket: Bucket, by_slot: dict[tuple[int, int], bytes], rows: list[bytes]
) -> list[int]:
    """Adds to `rows`, and returns the tokens. Padding rows are empty and greedy."""
    tokens: list[int] = []
    blank = [0] * (bucket.width - 1)  # The drafts are on the devices.
    for chunk in chunks:
        sequence, start, end, emits, source, target, drafts = chunk
        room, scored = min(len(sequence.pages) * PAGE_SIZE, sequence.max_length), bool(sequence.unscored(end))
        places = len(tokens), end - start + drafts, start, room, sequence.pages[(room - 1) // PAGE_SIZE]
        step = _STEP.pack(*places, sequence.slot, source, target, scored, emits)
        rows += step, by_slot[sequence.group, sequence.slot]
        tokens += (sequence.tokens[start:end] or [LATEST]) + blank
        for at, length, *_ in chunk.placeholders if start < sequence.prompt_length else ():
            tokens[places[0] + at : places[0] + at + length] = [PLACEHOLDER] * length
    for row in range(len(chunks), bucket.rows):
        rows += _STEP.pack(row * bucket.width if bucket.decode else len(tokens), *[0] * 9), _PADDING
    return tokens + [0] * (bucket.tokens - len(tokens))


def has_penalty(params: SamplingParams) -> bool:
    penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
    return penalties != (0, 0, 1) or bool(params.logit_bias or params.min_tokens)


_PADDING = _pack_settings(SamplingParams(temperature=0), 0, 0, 0)
