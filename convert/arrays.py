"""One tensor on disk: the Zarr 3 array that Orbax keeps for each leaf, read and written with TensorStore.

An array is cut twice. *Pieces* are files, and bound the memory that writing takes. *Tiles* are the units within a
file that can be read alone. They cut every axis, so whichever way a mesh splits a tensor, a device reads little
beyond its own slice.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np
import tensorstore

from convert.tensors import Index, TensorSpec

PIECE_BYTES = 16 * 2**20
_TILE_SIDE = 256
_VECTOR_TILE = 2**16


class StoredArray:
    """TensorStore reports every failure, of the disk or of a checksum, as a ValueError."""

    def __init__(self, path: Path, **options: object) -> None:
        self.path = path
        kvstore = {"driver": "file", "path": str(path)}
        # Every tile is stored even if it is all zeros, so that a lost one is an error and never reads as zeros.
        strict = {"store_data_equal_to_fill_value": True, "fill_missing_data_reads": False}
        self._store = tensorstore.open({"driver": "zarr3", "kvstore": kvstore, **strict, **options}).result()
        self.spec = TensorSpec(tuple(self._store.shape), self._store.dtype.numpy_dtype)
        self._piece = cast(tuple[int, ...], self._store.chunk_layout.write_chunk.shape or ())

    @classmethod
    def create(cls, path: Path, spec: TensorSpec) -> "StoredArray":
        tile = _tile_shape(spec.shape)
        # Weights hardly compress, and trying would make the processor the bottleneck.
        tile_codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
        metadata = {
            "shape": spec.shape,
            "data_type": spec.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": _piece_shape(spec, tile)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": tile, "codecs": tile_codecs}}],
        }
        return cls(path, create=True, delete_existing=True, metadata=metadata)

    def read(self, index: Index) -> np.ndarray:
        return self._store[index].read().result()

    def write(self, index: Index, values: np.ndarray) -> None:
        self._store[index].write(values, can_reference_source_data_indefinitely=True).result()

    def pieces(self) -> Iterator[Index]:
        for cell in self._cells():
            axes = zip(cell, self._piece, self.spec.shape, strict=True)
            yield tuple(slice(place * step, min((place + 1) * step, size)) for place, step, size in axes)

    def bytes_on_disk(self) -> int:
        """The size of all pieces together. Raises OSError if one is missing."""
        return sum((self.path / ".".join(["c", *map(str, cell)])).stat().st_size for cell in self._cells())

    def _cells(self) -> Iterator[tuple[int, ...]]:
        axes = zip(self.spec.shape, self._piece, strict=True)
        return itertools.product(*(range(math.ceil(size / step)) for size, step in axes))


def _tile_shape(shape: tuple[int, ...]) -> list[int]:
    """Part of one matrix. Tiles at the edges are padded, so each axis is cut as evenly as it can be."""
    limit = _VECTOR_TILE if len(shape) == 1 else _TILE_SIDE
    sides = [math.ceil(size / math.ceil(size / limit)) if size else 1 for size in shape[-2:]]
    return [1] * (len(shape) - len(sides)) + sides


def _piece_shape(spec: TensorSpec, tile: list[int]) -> list[int]:
    """As many tiles as fit, taken from the last axis first, which keeps a piece contiguous in its source."""
    room = PIECE_BYTES // (math.prod(tile) * spec.dtype.itemsize)
    piece = list(tile)
    for axis in reversed(range(len(tile))):
        tiles = max(1, min(room, math.ceil(spec.shape[axis] / tile[axis])))
        piece[axis] *= tiles
        room //= tiles
    return piece
