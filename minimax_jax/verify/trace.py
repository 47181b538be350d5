"""Running a model over a text, and recording what each of its layers does."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from convert.config.model import ModelConfig
from minimax_jax.engine.sizing import Capacity
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import LayerCache, LayerCaches, allocate, describe_caches, pages_for
from minimax_jax.model.layers.block import Block
from minimax_jax.model.sharding import sharding
from minimax_jax.model.stack import REPLICATED, MiniMax, cache_specs, run_layers, whole_logits
from pallas_kernels.attention.packing import Packing

Tokens = Int[np.ndarray, " tokens"]
Positions = Int[np.ndarray, " positions"]

_TRACE_BYTES = 2**28
_LEAST_POSITIONS = 256


class Routes(NamedTuple):
    """What went into each router, and what came out."""

    inputs: Float[np.ndarray, "positions routers hidden"]
    chosen: Int[np.ndarray, "positions routers chosen"]
    routing_weights: Float[np.ndarray, "positions routers chosen"]


class Trace(NamedTuple):
    logits: Float[np.ndarray, "positions vocab"]
    hidden: Float[np.ndarray, "positions hidden"]
    """After the final norm."""
    layers: Float[np.ndarray, "positions layers hidden"]
    routes: Routes | None = None


def recorded_positions(config: ModelConfig, layers: int, tokens: int) -> Positions:
    """Every position, or evenly spread ones where all would take too much memory."""
    room = _TRACE_BYTES // (4 * (config.vocab_size + (2 * layers + 1) * config.hidden_size))
    return np.linspace(0, tokens - 1, min(tokens, max(room, _LEAST_POSITIONS))).round().astype(np.int32)


def run_whole(model: MiniMax, tokens: Tokens, positions: Positions) -> Trace:
    """With no cache, and so with none of the code that writes, reads or decodes from one."""
    trace, _ = jax.jit(_observe)(model, Batch.whole(jnp.asarray(tokens)[None]), None, positions)
    return jax.device_get(trace)


class Feeder:
    """Feeds one sequence through a cache as the engine does, in chunks or token by token."""

    def __init__(self, model: MiniMax, capacity: Capacity, tokens: Tokens, positions: Positions) -> None:
        self.tokens, self.positions = tokens, positions
        pages, slots = capacity.pages, capacity.max_num_seqs
        layers = describe_caches(model.config, model.mesh, model.dtype, capacity.kv_dtype, pages=pages, slots=slots)
        self.described = layers[: len(model.layers)]
        # With two chunks at least, a state is carried; with the last pages in reverse, the table is followed.
        self.chunk = min(capacity.max_num_batched_tokens, -(-len(tokens) // 2))
        self.slot = slots - 1
        self._table = np.arange(pages, dtype=np.int32)[::-1][None, : pages_for(capacity.max_model_len)]
        self._rows_a_chunk = np.bincount(positions // self.chunk).max()

        self._weights, structure = jax.tree.flatten(model)
        placed = jax.tree.map(lambda x: x.sharding, self.described)
        self._step = jax.jit(
            functools.partial(_step, structure),
            static_argnames="decode",
            donate_argnums=1,
            out_shardings=(sharding(model.mesh), placed),
        )

    def run(self, *, decode: bool) -> tuple[Trace, LayerCaches]:
        """The whole text, and the caches that it leaves."""
        caches, parts, width = allocate(self.described), [], 1 if decode else self.chunk
        for start in range(0, len(self.tokens), width):
            first, last = np.searchsorted(self.positions, [start, start + width])
            rows = self.positions[first:last] - start
            trace, caches = self.step(caches, self.tokens[start : start + width], start, rows, decode=decode)
            if count := len(rows):
                parts.append(jax.tree.map(lambda x, count=count: np.array(x)[:count], trace))
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts), caches

    def step(
        self, caches: LayerCaches, tokens: Tokens, context: int, rows: Positions, *, decode: bool
    ) -> tuple[Trace, LayerCaches]:
        """Append `tokens` to the `context` that the caches hold, which are donated. The trace is padded past `rows`."""
        width, kept = (1, 1) if decode else (self.chunk, self._rows_a_chunk)
        row = np.array([0, len(tokens), context, self.slot], np.int32)[:, None]
        inputs = _pad(tokens, width), row, self._table, _pad(rows, int(kept))
        return self._step(self._weights, caches, inputs, decode=decode)


def _pad(values: Int[np.ndarray, " count"], size: int) -> Int[np.ndarray, " size"]:
    padded = np.zeros(size, np.int32)
    padded[: len(values)] = values
    return padded


def _step(
    structure: Any, weights: list[Array], caches: LayerCaches, inputs: tuple[Any, ...], *, decode: bool
) -> tuple[Trace, LayerCaches | None]:
    tokens, (*spans, slots), table, rows = inputs
    batch = Batch.build(tokens, Packing(table, *spans), slots, decode=decode)
    return _observe(jax.tree.unflatten(structure, weights), batch, caches, rows)


def _observe(model: MiniMax, batch: Batch, caches: LayerCaches | None, rows: Array) -> tuple[Trace, LayerCaches | None]:
    """The model's own forward pass, keeping what it computes for the tokens in `rows`."""

    def local(model: MiniMax, batch: Batch, caches: LayerCaches | None, rows: Array) -> tuple[Any, LayerCaches | None]:
        outputs: list[Array] = []
        routes: list[Routes] = []

        def run_block(*arguments: Any) -> tuple[Hidden, LayerCache | None]:
            x, cache, routed = _run_watched(*arguments)
            outputs.append(x[rows])
            routes.extend(Routes(*(array[rows] for array in route)) for route in routed)
            return x, cache

        hidden, caches = run_layers(model, batch, caches, run_block)
        stacked = jax.tree.map(lambda *layers: jnp.stack(layers, axis=1), *routes) if routes else None
        return (hidden[rows], jnp.stack(outputs, axis=1), stacked), caches

    specs = cache_specs(model, caches)
    mapped = model._per_device(local, (REPLICATED, specs, REPLICATED), (REPLICATED, specs))
    (hidden, layers, routes), caches = mapped(batch, caches, rows)
    logits: Any = whole_logits(model, hidden)
    return Trace(logits, hidden, layers, routes), caches


@jax.jit
def _run_watched(block: Block, *arguments: Any) -> tuple[Hidden, LayerCache | None, list[tuple[Array, ...]]]:
    """Run a block, and listen to its router. Under `jit` the block is a copy, so the model itself is not changed."""
    routed: list[tuple[Array, ...]] = []
    if block.mlp is None:
        router = block.block_sparse_moe.gate

        def listen(h: Hidden, bias: Any) -> tuple[Array, Array]:
            chosen, routing_weights = router(h, bias)
            routed.append((h, chosen, routing_weights))
            return chosen, routing_weights

        vars(block.block_sparse_moe)["gate"] = listen
    return *block(*arguments), routed
