"""What every method does with one weight."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float32

from convert.errors import CheckpointError
from convert.tensors.specs import Index, TensorSpec


class Quantizer(abc.ABC):
    """Gives a weight's quantized values. Its scales are found on the way, so that the source is read only once."""

    config: ClassVar[dict[str, Any]]
    """The `quantization_config` of the result, which also decides the weights that are quantized."""
    values: ClassVar[str]
    scales: ClassVar[str]
    block: ClassVar[tuple[int, int]]
    """The rows and columns of `values` that share a scale."""

    def __init__(
        self, name: str, source: Callable[[Index], np.ndarray], shape: tuple[int, ...], scales: TensorSpec
    ) -> None:
        """`source` gives a float32 copy of a box of the weight."""
        self._name, self._source, self._shape = name, source, shape
        self._scales = np.empty(scales.shape, scales.dtype)

    def read_values(self, index: Index) -> np.ndarray:
        """Any box. It is extended to whole blocks, so boxes that share a block find the same scale for it."""
        if len(index) == 2:
            return self._read_matrix((), *index)
        experts = range(index[0].start, index[0].stop)
        return np.stack([self._read_matrix((slice(expert, expert + 1),), *index[1:]) for expert in experts])

    def read_scales(self, index: Index) -> np.ndarray:
        """Right only once their values have been read."""
        return self._scales[index]

    @abc.abstractmethod
    def _read_matrix(self, expert: Index, rows: slice, columns: slice) -> np.ndarray: ...

    def _finite(self, peaks: Float32[np.ndarray, " blocks"]) -> Float32[np.ndarray, " blocks"]:
        if not np.isfinite(peaks).all():
            raise CheckpointError(
                f"{self._name} holds NaN or infinity, so it cannot be quantized. Download the checkpoint again."
            )
        return peaks
