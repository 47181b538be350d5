"""The engine's own step on one device's share of a released model, as milliseconds a layer.

Two models are timed: a last layer alone, and a few layers before that one. Their difference leaves out the embedding,
the head and the sampler, and the last layer too, which prefill cuts short. One device has no collectives.
"""

import functools
import time
from collections import Counter
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.gpu_check import clock, profiling
from benchmarks.gpu_check.configs import FAMILIES, one_share
from benchmarks.gpu_check.workers import Ready, Result
from benchmarks.gpu_check.workers import describe as describe_error
from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.config.sampling import SamplingParams
from minimax_jax.distributed import ALONE
from minimax_jax.engine.detokenizer import ReplyText
from minimax_jax.engine.sampler import NO_TOKEN
from minimax_jax.engine.sequence import Chunk, Sequence
from minimax_jax.engine.sizing import Capacity, fit
from minimax_jax.engine.speculation.ngram import Ngram
from minimax_jax.engine.worker.buckets import smallest_bucket
from minimax_jax.engine.worker.programs import Programs
from minimax_jax.engine.worker.runner import Runner
from minimax_jax.loading.dummy import RandomWeights
from minimax_jax.loading.prepare import describe_model
from minimax_jax.loading.weights import load_weights
from minimax_jax.model.cache import allocate, pages_for
from minimax_jax.model.sharding import make_mesh
from minimax_jax.model.stack import MiniMax
from pallas_kernels.dispatch import Kernels

CONTEXT = 8192


class Step(NamedTuple):
    """Rows that each reach `context` with `length` new tokens."""

    rows: int
    length: int
    context: int
    drafts: int = 0
    """Those that follow a row's token, all wrong. An n-gram lookup takes them in, and is never asked for more."""

    def proposer(self, model: MiniMax) -> Ngram | None:
        return Ngram(model.mesh, self.drafts, 5, 5) if self.drafts else None

    def __str__(self) -> str:
        if self.drafts:
            return f"verifying {self.rows} x {1 + self.drafts}"
        return f"batch {self.rows}" if self.length == 1 else f"prefill of {self.length:,}"


def sizes(interpret: bool) -> list[Step]:
    if interpret:
        return [Step(1, 1, 128), Step(1, 1, 128, drafts=2), Step(1, 8, 128)]
    return [*(Step(rows, 1, CONTEXT) for rows in (4, 32, 64)), Step(4, 1, CONTEXT, drafts=3), Step(1, 2048, CONTEXT)]


def describe(weights: RandomWeights, kernels: Kernels) -> MiniMax:
    return describe_model(weights.config, weights.tensors, make_mesh(weights.config, 1), LoadOptions(kernels=kernels))


def compile_step(model: MiniMax, step: Step) -> tuple[Capacity, jax.stages.Compiled]:
    """The model's program is kept, for a runner to find."""
    limits = Limits(max_model_len=step.context, max_num_seqs=max(step.rows, 8), enable_prefix_caching=False)
    programs = Programs(model, capacity := fit(model, limits, memory=2**50), step.proposer(model))
    bucket = smallest_bucket(
        programs.buckets, step.rows * step.length, step.rows, decode=step.length == 1, width=1 + step.drafts
    )
    return capacity, programs.lower_forward(bucket).compile()


def time_step(ready: Ready, name: str, step: Step) -> Result:
    family = FAMILIES[name]
    layers = family.layers if clock.on_gpu() else family.layers[:1]
    engines = [_Engine(one_share(family, mixers), step) for mixers in (layers[-1:], layers + layers[-1:])]
    ready()
    repeats = 20 if clock.on_gpu() else 1
    for engine in engines:
        engine.load()
        if (engine.run(1) == NO_TOKEN).any():
            return {"failed": "the logits are not finite"}
    last, whole = (engine.milliseconds(repeats) for engine in engines)
    result: Result = {"ms_a_layer": (whole - last) / len(layers), "one_layer_step_ms": last, "layers": len(layers)}
    try:
        few, many = (profiling.kernels(lambda engine=engine: engine.run(repeats)) for engine in engines)
    except Exception as error:  # The times are worth having without it.
        return result | {"no_profile": describe_error(error)}
    return result | {"profile": _each_layer(many, few, repeats * len(layers))}


def _each_layer(many: profiling.Profile, few: profiling.Profile, count: int) -> dict[str, dict[str, float]]:
    """The kernels that the extra layers add, slowest first."""
    launches, added = many.launches - few.launches, Counter(many.ms)
    added.subtract(few.ms)
    return {
        name: {"ms": ms / count, "launches": launches[name] / count}
        for name, ms in added.most_common()
        if launches[name]
    }


class _Engine:
    """It compiles the model at once, and takes no device memory until `load`."""

    def __init__(self, weights: RandomWeights, step: Step) -> None:
        self._source, self._step, self._model = weights, step, describe(weights, "pallas")
        self._capacity, _ = compile_step(self._model, step)

    def load(self) -> None:
        load_weights(self._model, self._source, tokenizer=None, for_engine=True)
        self._runner = Runner(self._model, self._capacity, ALONE, self._step.proposer(self._model))
        self._runner.state = allocate(self._runner.programs.state)  # The context is read, though nothing wrote it.
        if (blank := (latest := self._runner.state.latest).drafts) is not None:
            drafts = np.random.default_rng(1).integers(self._model.config.vocab_size, size=blank.shape, dtype=np.int32)
            self._runner.state = self._runner.state._replace(
                latest=latest._replace(drafts=jax.device_put(drafts, blank.sharding))
            )

    def milliseconds(self, repeats: int) -> float:
        started = time.perf_counter()
        self.run(repeats)
        return 1000 * (time.perf_counter() - started) / repeats

    def run(self, count: int) -> np.ndarray:
        """Steps launched one after another with no wait, as the engine launches them. Each has other tokens."""
        (rows, length, context, drafts), rng = self._step, np.random.default_rng(0)
        end = context - drafts
        chunks = [Chunk(each, end - length, end, True, each.slot, each.slot, drafts) for each in self._sequences]
        for tokens in rng.integers(self._model.config.vocab_size, size=(count, rows, length)).tolist():
            for sequence, new in zip(self._sequences, tokens, strict=True):
                sequence.tokens[end - length : end] = new
            self._runner.forward(chunks, decode=length == 1)
            outputs = self._runner.sample(chunks, list(range(rows)))
            for sequence in self._sequences:
                sequence.reused = 0  # Only its first step sends its pages.
        return np.asarray(outputs.tokens)[:rows]

    @functools.cached_property
    def _sequences(self) -> list[Sequence]:
        """Sampled with the released models' own settings."""
        (rows, length, context, drafts), params = self._step, SamplingParams(top_p=0.95, top_k=40)
        key, reply, pages = np.zeros(2, np.uint32), ReplyText(None, params), np.arange(rows * pages_for(context))
        start = context - drafts - length
        return [
            Sequence([0] * context, params, key, context, length, reply, pages=own, slot=slot, reused=start)
            for slot, own in enumerate(pages.reshape(rows, -1).tolist())
        ]
