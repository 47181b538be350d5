"""The device programs that follow the sampler's, as pure functions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from convert.config.model import ModelConfig
from minimax_jax.engine.speculation.proposer import Anchors, Drafts, Proposer, Target
from minimax_jax.engine.worker.packing import Packed, Rows
from minimax_jax.engine.worker.steps import Fed, Latest, PageTable, live_slots
from minimax_jax.model.batch import Batch
from minimax_jax.model.cache import UNCOMMITTED_SPECS, LayerCaches, Uncommitted
from minimax_jax.model.layers.lightning import decay_slopes, own_slopes
from minimax_jax.model.sharding import BY_GROUP, REPLICATED, by_group
from minimax_jax.model.weights import per_device
from pallas_kernels.attention.packing import Packing
from pallas_kernels.dispatch import Kernels
from pallas_kernels.lightning import lightning_commit

Modules = tuple[Proposer, Target]


def commit(
    config: ModelConfig,
    mesh: Mesh,
    kernels: Kernels,
    caches: LayerCaches,
    uncommitted: dict[int, Uncommitted],
    packed: Packed,
    latest: Latest,
) -> LayerCaches:
    """Add to each lightning state the tokens that the sampler has accepted."""

    def describe(packed: Packed, latest: Latest) -> tuple[Array, ...]:
        rows = Rows.unpack(packed)
        indices = jnp.where(rows.context > 0, rows.sources, -1), jnp.where(rows.lengths > 0, rows.targets, -1)
        return *indices, latest.positions[rows.slots] - rows.context

    specs = tuple(UNCOMMITTED_SPECS), REPLICATED, BY_GROUP

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=UNCOMMITTED_SPECS.pool, check_vma=False)
    def one_layer(layer: Any, slopes: Array, table: tuple[Array, ...]) -> Array:
        pool, k, v = layer
        return lightning_commit(k, v, own_slopes(slopes, k.shape[2]), pool, *table, kernels=kernels)

    table, updated = by_group(mesh, describe)(packed, latest), list(caches)
    for index, layer in uncommitted.items():
        updated[index] = one_layer((caches[index], *layer[1:]), decay_slopes(config, index), table)
    return tuple(updated)


def update(
    modules: Modules,
    cache: Any,
    page_table: PageTable,
    latest: Latest,
    packed: Packed,
    fed: Fed,
    *,
    mesh: Mesh,
    specs: Any,
) -> Any:
    def local(modules: Modules, cache: Any, page_table: PageTable, latest: Latest, packed: Packed, fed: Fed) -> Any:
        (proposer, target), rows = modules, Rows.unpack(packed)
        packing = Packing(page_table[rows.slots], rows.starts, rows.lengths, rows.context)
        batch = Batch.build(fed.tokens, packing, rows.slots, decode=False)
        return proposer.update(cache, target, batch, fed.aux, latest.positions[rows.slots])

    return per_device(modules, mesh, local, (specs, *[BY_GROUP] * 4), specs)(cache, page_table, latest, packed, fed)


def propose(
    modules: Modules,
    cache: Any,
    page_table: PageTable,
    latest: Latest,
    packed: Packed,
    count: int,
    *,
    mesh: Mesh,
    specs: Any,
) -> tuple[Any, Latest, Drafts]:
    def local(
        modules: Modules, cache: Any, page_table: PageTable, latest: Latest, packed: Packed
    ) -> tuple[Any, Latest, Drafts]:
        (proposer, target), rows = modules, Rows.unpack(packed)
        # The next token of a prompt is not the one that was sampled.
        room = jnp.where((rows.emits > 0) & (rows.lengths > 0), rows.room, 0)
        anchors = Anchors(latest.tokens[rows.slots], latest.positions[rows.slots], page_table[rows.slots], room)
        cache, drafts = proposer.propose(cache, target, anchors, count)
        assert latest.drafts is not None
        stored = latest.drafts.at[live_slots(rows, latest), :count].set(drafts, mode="drop")
        return cache, latest._replace(drafts=stored), drafts

    mapped = per_device(modules, mesh, local, (specs, *[BY_GROUP] * 3), (specs, BY_GROUP, BY_GROUP))
    return mapped(cache, page_table, latest, packed)
