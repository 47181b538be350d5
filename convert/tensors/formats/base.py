"""What a format tells: which tensors hold a matrix in a file, and how they become one of the forms in memory."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from convert.config.quantization.scheme import Scheme
from convert.tensors.specs import Index, Part, TensorSpec

Shape = tuple[int, int]


class ReadPart(Protocol):
    module: str
    """The matrix's name, for messages."""

    def __call__(self, name: str, *index: slice) -> np.ndarray:
        """A box of one of a single matrix's stored tensors. Axes that are left out are read whole."""


class Repacked(NamedTuple):
    """One of a single matrix's tensors in memory, which the file holds in another way."""

    spec: TensorSpec
    read: Callable[[ReadPart, Index], np.ndarray]

    @classmethod
    def whole(cls, shape: tuple[int, ...], dtype: np.dtype, make: Callable[[ReadPart], np.ndarray]) -> "Repacked":
        """For one that is small enough to be made again for each box."""
        return cls(TensorSpec(shape, dtype), lambda read, index: make(read).reshape(shape)[index])


@dataclass(frozen=True)
class Format(abc.ABC):
    """Tensors are named within their module, and have no axis for experts."""

    label: str
    values: str
    """The tensor that holds the codes."""

    @abc.abstractmethod
    def shape(self, stored: Shape) -> Shape:
        """The matrix's rows and columns, given the shape of `values`."""

    @abc.abstractmethod
    def multiples(self, scheme: Scheme) -> Shape:
        """What must divide the rows and the columns."""

    @abc.abstractmethod
    def parts(self, scheme: Scheme, shape: Shape) -> dict[str, Part]:
        """The tensors in a file."""

    @abc.abstractmethod
    def in_memory(self, scheme: Scheme, shape: Shape, stored: Mapping[str, TensorSpec]) -> dict[str, str | Repacked]:
        """The tensors that `convert.tensors.forms` describes. A string is a stored one, to be taken as it is."""
