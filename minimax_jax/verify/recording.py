"""A model that tells the host what its layers compute, and can be made to repeat another run's choices.

Experts and blocks whose scores nearly tie change places under any rounding, and a changed choice moves a token's output
far more than rounding does. With the choices replayed, what is left between two runs is their arithmetic.
"""

import copy
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import LayerCache
from minimax_jax.model.collectives import shard_index
from minimax_jax.model.layers.block import Block
from minimax_jax.model.sharding import Axes, sharding, ways
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import Frozen

Positions = Int[np.ndarray, " positions"]


class Choices(NamedTuple):
    """What every token chose for itself, by layer."""

    experts: dict[int, Int[np.ndarray, "tokens chosen"]]
    blocks: dict[int, Int[np.ndarray, "tokens kv_heads top_blocks"]]


class Routes(NamedTuple):
    """What went into each router, and what came out."""

    inputs: Float[np.ndarray, "positions routers hidden"]
    chosen: Int[np.ndarray, "positions routers chosen"]
    routing_weights: Float[np.ndarray, "positions routers chosen"]


class Recorder:
    """Keeps choices for all of a text's `tokens`, and values for those at `positions`."""

    def __init__(self, tokens: int, positions: Positions) -> None:
        self._tokens, self._positions, self._writing = tokens, positions, threading.Lock()
        self._found: dict[tuple[str, int, int], np.ndarray] = {}

    def attach(self, model: MiniMax, replay: Choices | None = None) -> MiniMax:
        """A model that shares these weights, and that the engine runs as it would any other."""

        def constant(value: Any, axes: Axes) -> Frozen | None:
            placed = sharding(model.mesh, axes)
            return None if value is None else Frozen(jax.device_put(np.int32(value), placed), axes=axes)

        def layers() -> Iterator[_Recorded]:
            for index, block in enumerate(model.layers):
                experts, blocks = (table.get(index) for table in replay or ({}, {}))
                tables = constant(experts, (None, None)), constant(blocks, (None, "kv_heads", None))
                yield _Recorded(block, self, constant(index, ()), *tables)

        self._shards, twin = ways(model.mesh, "kv_heads"), copy.copy(model)
        twin.layers = nnx.List(layers())  # type: ignore[arg-type]
        return twin

    def take(self) -> tuple[Float[np.ndarray, "positions layers hidden"], Routes | None, Choices]:
        """Each layer's output and the rest of what has been run, which is then forgotten."""
        jax.effects_barrier()
        found, self._found = self._found, {}

        def by_layer(name: str, shard: int = 0) -> dict[int, np.ndarray]:
            return {
                layer: found[each, layer, part] for each, layer, part in sorted(found) if (each, part) == (name, shard)
            }

        def stacked(name: str) -> np.ndarray:
            return np.stack(list(by_layer(name).values()), axis=1)

        experts, parts = by_layer("experts"), [by_layer("blocks", shard) for shard in range(self._shards)]
        blocks = {layer: np.concatenate([part[layer] for part in parts], axis=1) for layer in parts[0]}
        routes = Routes(stacked("inputs"), stacked("experts")[self._positions], stacked("weights")) if experts else None
        return stacked("outputs"), routes, Choices(experts, blocks)

    def write(self, layer: Any, shard: Any, positions: Any, values: dict[str, Any]) -> None:
        """Every device calls this. All but the blocks are the same on each."""
        positions = np.asarray(positions)
        for name, array in values.items():
            if name == "blocks" or not shard:
                kept = np.arange(self._tokens) if name in Choices._fields else self._positions
                rows = np.minimum(np.searchsorted(kept, positions), len(kept) - 1)
                live, array, key = kept[rows] == positions, np.asarray(array), (name, int(layer), int(shard))
                with self._writing:
                    if key not in self._found:
                        self._found[key] = np.zeros((len(kept), *array.shape[1:]), array.dtype)
                    self._found[key][rows[live]] = array[live]


class _Recorded(nnx.Module):
    def __init__(
        self, block: Block, recorder: Recorder, index: Frozen | None, experts: Frozen | None, blocks: Frozen | None
    ) -> None:
        self.block, self.recorder, self.index, self.experts, self.blocks = block, recorder, index, experts, blocks

    def __call__(self, x: Hidden, batch: Batch, *rest: Any) -> tuple[Hidden, LayerCache | None]:
        """Under `jit` the block is a copy, so what is put in place of its parts here does not change the model."""
        block, values = self.block, dict[str, Array]()
        router = None if block.mlp else block.block_sparse_moe.gate
        select = getattr(block.self_attn, "_select", None)

        def route(h: Hidden, bias: Any, **numbering: Any) -> tuple[Array, Array]:
            assert router is not None
            chosen, weights = router(h, bias, **numbering)
            values.update(inputs=h, experts=chosen + numbering["first"], weights=weights)
            if self.experts is None:
                return chosen, weights
            # A bias counts only for choosing, so the router's own code still weighs the experts.
            return router(
                h, 2 * jax.nn.one_hot(self.experts[batch.positions], block.config.num_experts).sum(1), **numbering
            )

        def choose_blocks(index_q: Array, cache: Any, page_table: Array, part: Batch) -> Array:
            """In a mixed step this is called for the prompts, and then for the first tokens, to decode them."""
            assert select is not None
            own = select(index_q, cache, page_table, part)
            mine, count = (part.positions >= 0)[:, None, None], len(own)
            before = values.get("blocks", own)
            values["blocks"] = before.at[:count].set(jnp.where(mine, own, before[:count]))
            return own if self.blocks is None else jnp.where(mine, self.blocks[part.positions], own)

        if router:
            vars(block.block_sparse_moe)["gate"] = route
        if select:
            vars(block.self_attn)["_select"] = choose_blocks
        values["outputs"], cache = block(x, batch, *rest)
        assert self.index is not None
        jax.debug.callback(self.recorder.write, self.index[...], shard_index("kv_heads"), batch.positions, values)
        return values["outputs"], cache
