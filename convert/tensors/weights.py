"""Tensors that can be read a box at a time, wherever they are."""

import functools
import hashlib
import threading
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from convert.tensors.specs import Index, TensorSpec

_SAMPLED_TENSORS, _SAMPLED_VALUES = 64, 256


class Weights(Protocol):
    tensors: dict[str, TensorSpec]
    """The model's, under their stored names."""
    set_aside: dict[str, TensorSpec]
    """Those that the text model does not use, under their Hugging Face names less any expert's index."""

    def read(self, name: str, index: Index) -> np.ndarray:
        """One box of a tensor of either kind, in memory of its own."""


class Overlay:
    """Arrays in memory, on the host or on devices, that replace some of `base`'s tensors or add to them."""

    def __init__(
        self, arrays: Mapping[str, Any], base: Weights | None = None, dtypes: Mapping[str, Any] = {}, aside: str = ""
    ) -> None:
        """Names that begin with `aside` lose that, and are among those set aside."""
        own = {name: TensorSpec(array.shape, np.dtype(dtypes.get(name, array.dtype))) for name, array in arrays.items()}
        self.tensors, self.set_aside = (dict(base.tensors), dict(base.set_aside)) if base else ({}, {})
        for name, spec in own.items():
            (self.set_aside if aside and name.startswith(aside) else self.tensors)[name.removeprefix(aside)] = spec
        self._arrays, self._base = {name.removeprefix(aside): name for name in arrays}, base
        self._on_host = functools.lru_cache(maxsize=1)(lambda name: np.array(arrays[name], own[name].dtype))
        self._copying = threading.Lock()

    def read(self, name: str, index: Index) -> np.ndarray:
        if self._base is None or name in self._arrays:
            with self._copying:  # or every worker would miss the cache at once, and make a copy of its own
                whole = self._on_host(self._arrays[name])
            return whole[index].copy()
        return self._base.read(name, index)


class Lengthened:
    """The named tensors have so many rows, of which those past their own repeat the last."""

    def __init__(self, base: Weights, rows: Mapping[str, int]) -> None:
        self.tensors, self.set_aside, self._base = lengthened(base.tensors, rows), base.set_aside, base

    def read(self, name: str, index: Index) -> np.ndarray:
        if self.tensors.get(name) == self._base.tensors.get(name):
            return self._base.read(name, index)
        rows = np.minimum(np.arange(index[0].start, index[0].stop), self._base.tensors[name].shape[0] - 1)
        return self._base.read(name, (slice(int(rows[0]), int(rows[-1]) + 1), *index[1:]))[rows - rows[0]]


def lengthened(tensors: Mapping[str, TensorSpec], rows: Mapping[str, int]) -> dict[str, TensorSpec]:
    longer = {name: TensorSpec((count, *tensors[name].shape[1:]), tensors[name].dtype) for name, count in rows.items()}
    return {**tensors, **longer}


def whole(spec: TensorSpec) -> Index:
    return tuple(slice(0, size) for size in spec.shape)


def read_rows(weights: Weights, name: str, index: Index) -> np.ndarray:
    """A tensor at these slices of its first axes, and the whole of the others."""
    return weights.read(name, (*index, *whole(weights.tensors[name])[len(index) :]))


def fingerprint(weights: Weights) -> str:
    """All that an adapter of format 2 knows of its base: names, shapes, dtypes and a sample of the values."""
    names = sorted(weights.tensors)
    digest = hashlib.sha256()
    for name in names:
        digest.update(f"{name} {list(weights.tensors[name].shape)} {weights.tensors[name].dtype.name}\n".encode())
    for name in names[:: -(-len(names) // _SAMPLED_TENSORS)]:
        *leading, columns = weights.tensors[name].shape
        row = (*(slice(0, 1) for _ in leading), slice(0, min(columns, _SAMPLED_VALUES)))
        digest.update(weights.read(name, row).tobytes())
    return digest.hexdigest()
