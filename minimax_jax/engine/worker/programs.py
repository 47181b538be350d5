"""The jitted steps of one model, real or described. Engines whose models differ only in values share them."""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from minimax_jax.engine import sampler
from minimax_jax.engine.sizing import Capacity, describe_state
from minimax_jax.engine.speculation.programs import DraftPrograms, shared_with
from minimax_jax.engine.speculation.proposer import Proposer
from minimax_jax.engine.worker import steps
from minimax_jax.engine.worker.buckets import Bucket, draft_lengths, make_buckets, smallest_bucket
from minimax_jax.engine.worker.encoder import Encoder
from minimax_jax.engine.worker.packing import COLUMNS, pack
from minimax_jax.model.cache import UNCOMMITTED_SPECS, pages_for
from minimax_jax.model.fusing import fused
from minimax_jax.model.origin import Origin
from minimax_jax.model.sharding import BY_GROUP, REPLICATED, by_group, sharding, ways
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.vocabulary import Vocabulary
from minimax_jax.model.weights import taking_flat_weights
from minimax_jax.progress import progress_bar
from pallas_kernels.common.compat import compiler_options

SCORED_ROWS = 32
"""Prompt positions are scored this many at a time, so their logits take little device memory."""

logger = logging.getLogger(__name__)


class Programs:
    """Those that run the model take its weights as a flat list of arguments."""

    def __init__(self, model: MiniMax, capacity: Capacity, proposer: Proposer | None = None) -> None:
        self.config, self.vocabulary, model = model.config, model.vocabulary, fused(model)
        self.draft_lengths = draft_lengths(longest := proposer.length if proposer else 0)
        self.buckets = make_buckets(capacity.max_num_seqs, capacity.max_num_batched_tokens, model.mesh, longest)
        self._most_tokens = capacity.max_num_batched_tokens
        sizes_of_media = self.buckets[-1].tokens, self.config.hidden_size, capacity.max_model_len
        self.encoder = Encoder(model.vision, *sizes_of_media) if model.vision else None
        # Flattening a deep module takes milliseconds, so it is done once and not at every step.
        self.weights, structure = jax.tree.flatten(model := _for_steps(model))
        sizes = {"pages": capacity.pages, "slots": capacity.max_num_seqs, "snapshots": capacity.snapshots}
        width = pages_for(capacity.max_model_len)
        self.state = describe_state(model, capacity.kv_dtype, **sizes, table_width=width, proposer=proposer)
        self.drafting = DraftPrograms(model, proposer, self.state) if proposer else None
        # Naming the shardings of the results keeps the next call's arguments spelled the same.
        placed = jax.tree.map(lambda x: x.sharding, (self.state.caches, self.state.drafting))
        self._everywhere, self._by_group = sharding(model.mesh), sharding(model.mesh, ("batch",))
        self.groups, aux_layers = ways(model.mesh, "batch"), proposer.aux_layers if proposer else ()
        self.forward, self.score, self.fork = _model_programs(
            structure, *placed, model.mesh, aux_layers, capacity.routed_experts
        )
        self.sample, self.replace_row, self.penalize, self.restrict, self.truncate, self.rate, self.gather = (
            _small_programs(model.mesh)
        )

    def take_weights(self, model: MiniMax, proposer: Proposer | None) -> None:
        """From one that is described as the first was, so that nothing is compiled again."""
        if self.encoder and model.vision:
            self.encoder.vision = model.vision
        self.weights = jax.tree.leaves(model := _for_steps(fused(model)))
        if self.drafting:
            self.drafting.weights = jax.tree.leaves((proposer, shared_with(model)))

    def usable(self) -> steps.Usable:
        return jax.jit(self.vocabulary.usable, out_shardings=self._everywhere)()

    def lower_forward(self, bucket: Bucket) -> jax.stages.Lowered:
        state = self.state
        inputs = state.caches, state.page_table, state.latest, *pack([], bucket, {}, self.groups)
        media = self.encoder.described if self.encoder and not bucket.decode else None
        return self.forward.lower(self.weights, *inputs, media, decode=bucket.decode)

    def lower_sampler(self, rows: int, width: int = 1) -> Iterator[jax.stages.Lowered]:
        """Every stage, beginning with the two that most requests need."""
        history, vocab, on_device = self.state.history, self.vocabulary.size, self._on_device
        usable, rows = on_device(jnp.bool_, vocab).update(sharding=self._everywhere), rows * self.groups
        logits = on_device(jnp.float32, rows * width, vocab)
        packed, drafts = (
            on_device(jnp.int32, rows, COLUMNS),
            on_device(jnp.int32, rows, width - 1) if width > 1 else None,
        )
        yield self.sample.lower(history, self.state.latest, logits, packed, usable, drafts)
        yield self.truncate.lower(logits, packed, usable)
        yield self.penalize.lower(logits, packed, history, drafts)
        yield self.restrict.lower(logits, np.zeros((rows * width, -(-vocab // 32)), np.uint32))
        yield self.rate.lower(logits, on_device(jnp.int32, rows * width).update(sharding=self._everywhere))

    def lower_speculation(self, forward: jax.stages.Lowered, counts: list[int]) -> list[jax.stages.Lowered]:
        """What follows the sampler in that step, with a program for each of these lengths of draft."""
        if self.drafting is None:
            return []
        _, _, forwarded, uncommitted = forward.out_info
        rows, fed = jax.tree.map(lambda x: self._on_device(x.dtype, *x.shape), (forwarded.rows, forwarded.fed))
        by_head = self._everywhere.update(spec=UNCOMMITTED_SPECS.keys)
        uncommitted = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_head), uncommitted)
        state, programs = self.state, self.drafting
        inputs = programs.weights, state.drafting, state.page_table, state.latest, rows
        lowered = [programs.commit.lower(state.caches, uncommitted, rows, state.latest)] if uncommitted else []
        return [*lowered, programs.update.lower(*inputs, fed), *(programs.propose.lower(*inputs, n) for n in counts)]

    def _on_device(self, dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._by_group)

    def lower_all(self) -> Iterator[jax.stages.Lowered]:
        """All but those that only copy, the slowest to compile first."""
        drafted = set[int]()
        for bucket in reversed(self.buckets):
            yield (forward := self.lower_forward(bucket))
            yield from self.lower_speculation(forward, [] if bucket.rows in drafted else self.draft_lengths)
            drafted.add(bucket.rows)
        hidden = np.zeros((SCORED_ROWS, self.config.hidden_size), np.float32)
        yield self.score.lower(self.weights, hidden, np.zeros(SCORED_ROWS, np.int32))
        for rows, width in sorted({(bucket.rows, bucket.width) for bucket in self.buckets}):
            yield from self.lower_sampler(rows, width)
        if self.encoder:
            yield from (each for size in self.encoder.buckets for each in self.encoder.lower(size))

    def lower_first_step(self, prompt_length: int) -> Iterator[jax.stages.Lowered]:
        bucket = smallest_bucket(self.buckets, min(prompt_length, self._most_tokens), 1, decode=prompt_length == 1)
        yield self.lower_forward(bucket)
        yield from itertools.islice(self.lower_sampler(bucket.rows), 2)

    @contextlib.contextmanager
    def compiling(self, prompt_length: int | None = None) -> Iterator[None]:
        """Compile them all, or a prompt's first step, side by side while the block runs. Calls then find those.

        A GPU's autotuning tries real buffers, so this belongs before the cache takes the memory. One thread lowers them
        all, in one order, because a kernel's place in that order can be part of its key in the compilation cache.
        """
        if prompt_length is None:
            logger.info("Compiling %d steps, which later runs reuse", len(self.buckets))
        lowered = self.lower_all() if prompt_length is None else self.lower_first_step(prompt_length)
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, len(self.buckets)) + 1, thread_name_prefix="compile")
        started: Future[list[Future]] = pool.submit(lambda: [pool.submit(each.compile) for each in lowered])
        try:
            yield
            # The bar waits until now, to leave the screen to a download's.
            with progress_bar("Compiling", len(futures := started.result()), prompt_length is None) as report:
                for done, each in enumerate(as_completed(futures), start=1):
                    each.result()
                    report(done)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _for_steps(model: MiniMax) -> MiniMax:
    """In place. Each array that a step takes adds to its launch, so the tower's stay out.

    Without its vocabulary and its origin, a model shares its programs with one that is only described.
    """
    model.vision, model.origin = None, Origin()
    model.vocabulary = Vocabulary(model.vocabulary.size, model.vocabulary.size)
    return model


@functools.lru_cache(maxsize=16)
def _model_programs(
    structure: Any, caches: Any, drafting: Any, mesh: Mesh, aux_layers: tuple[int, ...], routed_experts: bool
) -> tuple[Any, ...]:
    own, specs = sharding(mesh, ("batch",)), jax.tree.map(lambda placed: placed.spec, (caches, drafting))
    forward = jax.jit(
        taking_flat_weights(structure, steps.forward_step, aux_layers=aux_layers, routed_experts=routed_experts),
        static_argnames="decode",
        donate_argnums=(1, 2),
        out_shardings=(caches, own, own, own.update(spec=UNCOMMITTED_SPECS.keys)),
        compiler_options=compiler_options(mesh),
    )
    fork = by_group(mesh, steps.fork, (*specs, BY_GROUP), specs)
    return (
        forward,
        jax.jit(taking_flat_weights(structure, steps.score), out_shardings=sharding(mesh)),
        jax.jit(fork, donate_argnums=(0, 1), out_shardings=(caches, drafting)),
    )


@functools.cache
def _small_programs(mesh: Mesh) -> tuple[Any, ...]:
    """They know nothing of the model, so they serve every kind of step and any depth.

    What process 0 reads goes to every device, since other hosts may have made it.
    """
    own, everywhere = sharding(mesh, ("batch",)), sharding(mesh)
    jit = functools.partial(jax.jit, out_shardings=own, compiler_options=compiler_options(mesh))
    sample = by_group(mesh, steps.sample, (*[BY_GROUP] * 4, REPLICATED, BY_GROUP))
    return (
        jit(sample, donate_argnums=(0, 1), out_shardings=(own, own, everywhere)),
        jit(steps.replace_row, donate_argnums=0),
        jit(by_group(mesh, steps.penalize)),
        jit(by_group(mesh, sampler.restrict)),
        jit(by_group(mesh, steps.truncate, (BY_GROUP, BY_GROUP, REPLICATED))),
        jit(by_group(mesh, steps.rate), out_shardings=everywhere),
        jit(lambda hidden: hidden, out_shardings=everywhere),
    )
