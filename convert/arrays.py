"""Reading one stored tensor, with TensorStore."""

from pathlib import Path
from typing import cast

import numpy as np
import tensorstore

from convert.layout import Layout
from convert.tensors import Index, TensorSpec


class StoredArray:
    """TensorStore reports every failure, of the disk or of a checksum, as a ValueError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        kvstore = {"driver": "file", "path": str(path)}
        # Every tile is stored even if it is all zeros, so a lost one is an error and never reads as zeros.
        store = tensorstore.open({"driver": "zarr3", "kvstore": kvstore, "fill_missing_data_reads": False}).result()
        self._store, chunks = store, store.chunk_layout
        self.spec = TensorSpec(tuple(store.shape), store.dtype.numpy_dtype)
        tile, piece = (cast(tuple[int, ...], chunk.shape or ()) for chunk in (chunks.read_chunk, chunks.write_chunk))
        self.layout = Layout(self.spec, tile, piece)

    def read(self, index: Index) -> np.ndarray:
        return self._store[index].read().result()

    def bytes_on_disk(self) -> int:
        """The size of all pieces together. Raises OSError if one is missing."""
        return sum((self.path / piece.file).stat().st_size for piece in self.layout.pieces())
