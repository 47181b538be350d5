"""The experts that each cached token chose, kept on the host by page, so that a cached prefix has them too."""

import numpy as np
from jaxtyping import Int

from convert.config.model import ModelConfig
from minimax_jax.engine.sequence import Chunk, Fork
from pallas_kernels.attention import PAGE_SIZE

Experts = Int[np.ndarray, "tokens moe_layers chosen"]


class RoutedExperts:
    """It is told of each step's forks and chunks when that step is read, so it follows the devices' pages."""

    def __init__(self, config: ModelConfig, groups: int, pages: int) -> None:
        each = config.num_layers - len(config.dense_layers), config.experts_per_token
        self._table = np.empty((groups, pages, PAGE_SIZE, *each), np.min_scalar_type(config.num_experts - 1))

    def fork(self, by_group: list[list[Fork]]) -> None:
        for table, forks in zip(self._table, by_group, strict=True):
            for fork in forks:
                table[fork.new_page] = table[fork.page]

    def write(self, chunk: Chunk, pages: list[int], experts: Experts) -> None:
        """`pages` are those that its sequence had when the step was launched."""
        first, positions = chunk.start // PAGE_SIZE, np.arange(chunk.start, chunk.end)
        own = np.array(pages[first : chunk.end // PAGE_SIZE + 1])[positions // PAGE_SIZE - first]
        self._table[chunk.sequence.group, own, positions % PAGE_SIZE] = experts[: chunk.length]

    def read(self, chunk: Chunk, pages: list[int]) -> Experts:
        """Of all its sequence's tokens up to its end."""
        return np.concatenate(self._table[chunk.sequence.group, pages])[: chunk.end]
