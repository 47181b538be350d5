"""MiniMax's decay slopes in float64. They are written out apart from the model's, so that they can check those."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from jaxtyping import Float, Float64


def exact_slopes(heads: int, layers: Sequence[int], depth: int) -> Float64[np.ndarray, "layers heads"]:
    return np.outer([1 - layer / max(depth - 1, 1) + 1e-5 for layer in layers], _alibi(heads))


def count_frozen(slopes: Float[np.ndarray, "..."]) -> int:
    """The heads whose decay factor is exactly 1 in bfloat16."""
    return int(np.sum(np.exp(-slopes.astype(np.float64)).astype(ml_dtypes.bfloat16) == 1))


def _alibi(heads: int) -> list[float]:
    lower = 2 ** (heads.bit_length() - 1)
    slopes = [2 ** (-8 * (head + 1) / lower) for head in range(lower)]
    return slopes if lower == heads else slopes + _alibi(2 * lower)[::2][: heads - lower]
