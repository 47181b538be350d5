"""Which weights a model has, told the same way whatever format it is in."""

import functools
from concurrent.futures import Executor

from convert.io.workers import in_order, workers
from convert.orbax.layout import Layout, Piece, checksum
from convert.orbax.reading import OrbaxWeights
from convert.tensors.weights import Weights


def tensor_checksums(weights: Weights) -> dict[str, str]:
    """The checksum that each tensor has once it is converted. If it is not, this reads every value."""
    with workers() as pool:
        return {name: _checksum(weights, name, pool) for name in weights.tensors}


def _checksum(weights: Weights, name: str, pool: Executor) -> str:
    def crcs(piece: Piece) -> bytes:
        return piece.encode(weights.read(name, piece.index))[1]

    layout = Layout.choose(weights.tensors[name])
    if isinstance(weights, OrbaxWeights) and weights.arrays[name].layout == layout:
        return weights.checksums[name]
    return checksum(layout.metadata(), in_order(pool, (functools.partial(crcs, piece) for piece in layout.pieces())))
