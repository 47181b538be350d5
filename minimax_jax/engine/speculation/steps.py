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
from minimax_jax.model.sharding import REPLICATED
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
    rows = Rows.unpack(packed)
    indices = jnp.where(rows.context > 0, rows.sources, -1), jnp.where(rows.lengths > 0, rows.targets, -1)

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(tuple(UNCOMMITTED_SPECS), REPLICATED), out_specs=UNCOMMITTED_SPECS.pool, check_vma=False
    )
    def one_layer(layer: Any, arguments: tuple[Array, ...]) -> Array:
        (pool, k, v), (slopes, *table) = layer, arguments
        return lightning_commit(k, v, own_slopes(slopes, k.shape[2]), pool, *table, kernels=kernels)

    counts, updated = latest.positions[rows.slots] - rows.context, list(caches)
    for index, layer in uncommitted.items():
        updated[index] = one_layer((caches[index], *layer[1:]), (decay_slopes(config, index), *indices, counts))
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
    rows = Rows.unpack(packed)
    packing = Packing(page_table[rows.slots], rows.starts, rows.lengths, rows.context)
    arguments = Batch.build(fed.tokens, packing, rows.slots, decode=False), fed.aux, latest.positions[rows.slots]

    def local(modules: Modules, cache: Any, arguments: tuple[Any, ...]) -> Any:
        return modules[0].update(cache, modules[1], *arguments)

    return per_device(modules, mesh, local, (specs, REPLICATED), specs)(cache, arguments)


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
    rows = Rows.unpack(packed)
    own: Latest = jax.tree.map(lambda table: table[rows.slots], latest)
    # The next token of a prompt is not the one that was sampled.
    room = jnp.where((rows.emits > 0) & (rows.lengths > 0), rows.room, 0)

    def local(modules: Modules, cache: Any, anchors: Anchors) -> tuple[Any, Drafts]:
        return modules[0].propose(cache, modules[1], anchors, count)

    anchors = Anchors(own.tokens, own.positions, page_table[rows.slots], room)
    cache, drafts = per_device(modules, mesh, local, (specs, REPLICATED), (specs, REPLICATED))(cache, anchors)
    assert latest.drafts is not None
    stored = latest.drafts.at[live_slots(rows, latest), :count].set(drafts, mode="drop")
    return cache, latest._replace(drafts=stored), drafts
