"""How one tensor lies on disk: a Zarr 3 array with the sharding codec, which is what Orbax keeps for a leaf.

An array is cut twice. *Pieces* are files, and bound the memory that writing takes. *Tiles* are the units within a
file that can be read alone. They cut every axis, so whichever way a mesh splits a tensor, a device reads little
beyond its own slice.

A piece holds its tiles in row-major order, each followed by its CRC-32C, and then an index of where they lie.
TensorStore reads pieces, but they are encoded here. Its writer took 1.1 processor seconds a GB of M2's experts where
this takes 0.8, and it keeps its CRCs to itself, so the manifest's checksums would need every file read again.
"""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Shaped, UInt8

from convert.tensors.specs import Index, TensorSpec

METADATA_FILE = "zarr.json"
PIECE_BYTES = 16 * 2**20
_TILE_SIDE = 256
_VECTOR_TILE = 2**16
_CRC_BYTES = 4
_INDEX_ENTRY_BYTES = 16


@dataclass(frozen=True)
class Layout:
    spec: TensorSpec
    tile_shape: tuple[int, ...]
    piece_shape: tuple[int, ...]

    @classmethod
    def choose(cls, spec: TensorSpec) -> "Layout":
        tile = _tile_shape(spec.shape)
        return cls(spec, tile, _piece_shape(spec, tile))

    def pieces(self) -> Iterator["Piece"]:
        for cell in itertools.product(*map(range, _counts(self.spec.shape, self.piece_shape))):
            axes = zip(cell, self.piece_shape, self.spec.shape, strict=True)
            index = tuple(slice(place * step, min((place + 1) * step, size)) for place, step, size in axes)
            yield Piece(self, ".".join(["c", *map(str, cell)]), index)

    def metadata(self) -> bytes:
        """The contents of `METADATA_FILE`."""
        # Weights hardly compress, and trying would make the processor the bottleneck.
        codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
        sharding = {"chunk_shape": self.tile_shape, "codecs": codecs, "index_codecs": codecs}
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.spec.shape,
            "data_type": self.spec.dtype.name,
            "fill_value": 0,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.piece_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
        return json.dumps(metadata).encode()


@dataclass(frozen=True)
class Piece:
    layout: Layout
    file: str
    index: Index

    @property
    def nbytes(self) -> int:
        """Of its values."""
        return math.prod(self._shape) * self.layout.spec.dtype.itemsize

    @property
    def file_size(self) -> int:
        return math.prod(self._grid) * self._record_size + math.prod(self._full_grid) * _INDEX_ENTRY_BYTES + _CRC_BYTES

    def encode(self, values: Shaped[np.ndarray, "..."]) -> tuple[UInt8[np.ndarray, " bytes"], bytes]:
        """The file's contents and its tiles' CRCs. Values are copied once, unless a tile at the edge needs padding."""
        grid, tile = self._grid or (1,), self.layout.tile_shape or (1,)
        bits = np.atleast_1d(values).view(f"u{values.itemsize}")
        padding = [(0, count * side - size) for count, side, size in zip(grid, tile, bits.shape, strict=True)]
        if any(after for _, after in padding):
            bits = np.pad(bits, padding)
        # NumPy moves a tile's row twice as fast as one opaque item.
        rows, tile = bits.view(f"V{tile[-1] * bits.itemsize}"), (*tile[:-1], 1)
        rows = rows.reshape([size for axis in zip(grid, tile, strict=True) for size in axis])

        contents = np.empty(self.file_size, np.uint8)
        records = self._records(contents)
        # Splitting axes never copies, so this is a view of `contents`.
        tiles = records[:, :-_CRC_BYTES].view(rows.dtype).reshape((*grid, *tile))
        tiles[...] = rows.transpose([*range(0, rows.ndim, 2), *range(1, rows.ndim, 2)])
        records[:, -_CRC_BYTES:] = crcs = _crcs(records[:, :-_CRC_BYTES])
        contents[records.size :] = self._index()
        return contents, crcs.tobytes()

    def verify(self, contents: UInt8[np.ndarray, " bytes"]) -> bytes | None:
        """The tiles' CRCs, or None unless these are contents that `encode` could have given."""
        if contents.size != self.file_size:
            return None
        records = self._records(contents)
        crcs = _crcs(records[:, :-_CRC_BYTES])
        intact = (records[:, -_CRC_BYTES:] == crcs).all() and (contents[records.size :] == self._index()).all()
        return crcs.tobytes() if intact else None

    def stored_crcs(self, descriptor: int) -> bytes:
        """The tiles' CRCs as an open file has them, without reading the tiles."""
        ends = range(self._record_size, math.prod(self._grid) * self._record_size + 1, self._record_size)
        return b"".join(os.pread(descriptor, _CRC_BYTES, end - _CRC_BYTES) for end in ends)

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(axis.stop - axis.start for axis in self.index)

    @property
    def _grid(self) -> tuple[int, ...]:
        """The tiles that hold values. A piece at the array's edge has fewer than `_full_grid`."""
        return _counts(self._shape, self.layout.tile_shape)

    @property
    def _full_grid(self) -> tuple[int, ...]:
        return _counts(self.layout.piece_shape, self.layout.tile_shape)

    @property
    def _record_size(self) -> int:
        return math.prod(self.layout.tile_shape) * self.layout.spec.dtype.itemsize + _CRC_BYTES

    def _records(self, contents: UInt8[np.ndarray, " bytes"]) -> UInt8[np.ndarray, "tiles record"]:
        return contents[: math.prod(self._grid) * self._record_size].reshape(-1, self._record_size)

    def _index(self) -> UInt8[np.ndarray, " bytes"]:
        """Each tile's offset and length, with all bits set for one beyond the array's edge, and then their CRC."""
        entries = np.full((*self._full_grid, 2), 2**64 - 1, "<u8")
        present = entries[tuple(map(slice, self._grid))]
        present[..., 0] = np.arange(math.prod(self._grid)).reshape(self._grid) * self._record_size
        present[..., 1] = self._record_size
        table = entries.reshape(1, -1).view(np.uint8)
        return np.append(table, _crcs(table))


def checksum(metadata: bytes, crcs: Iterable[bytes]) -> str:
    """A whole array's checksum. Unlike the CRCs within a file, it also tells when a sound file is the wrong one."""
    return hashlib.sha256(b"".join([metadata, *crcs])).hexdigest()


def _crcs(rows: UInt8[np.ndarray, "rows bytes"]) -> UInt8[np.ndarray, "rows 4"]:
    import google_crc32c  # Late, so that `make gpu-check` runs on a machine that lacks it.

    return np.array([google_crc32c.value(row) for row in rows], "<u4")[:, None].view(np.uint8)


def _counts(shape: tuple[int, ...], part: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.ceil(size / side) for size, side in zip(shape, part, strict=True))


def _tile_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Part of one matrix. Tiles at the edges are padded, so each axis is cut as evenly as it can be."""
    limit = _VECTOR_TILE if len(shape) == 1 else _TILE_SIDE
    sides = tuple(math.ceil(size / math.ceil(size / limit)) if size else 1 for size in shape[-2:])
    return (1,) * (len(shape) - len(sides)) + sides


def _piece_shape(spec: TensorSpec, tile: tuple[int, ...]) -> tuple[int, ...]:
    """As many tiles as fit, taken from the last axis first, which keeps a piece contiguous in its source."""
    room = PIECE_BYTES // (math.prod(tile) * spec.dtype.itemsize)
    piece = list(tile)
    for axis in reversed(range(len(tile))):
        tiles = max(1, min(room, math.ceil(spec.shape[axis] / tile[axis])))
        piece[axis] *= tiles
        room //= tiles
    return tuple(piece)
