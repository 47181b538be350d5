"""Running a model over a text, whole or through the engine's own steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from convert.config.model import ModelConfig
from minimax_jax.config.sampling import SamplingParams
from minimax_jax.distributed import ALONE
from minimax_jax.engine.detokenizer import ReplyText
from minimax_jax.engine.sequence import Chunk, Sequence
from minimax_jax.engine.sizing import Capacity
from minimax_jax.engine.worker.runner import Outputs, Runner
from minimax_jax.model.cache import LayerCaches, pages_for
from minimax_jax.model.sequences import Sequences
from minimax_jax.model.stack import MiniMax, forward, whole_logits
from minimax_jax.verify.recording import Choices, Positions, Recorder, Routes

Tokens = Int[np.ndarray, " tokens"]

_TRACE_BYTES = 2**28
_LEAST_POSITIONS = 256


class Trace(NamedTuple):
    logits: Float[np.ndarray, "positions vocab"]
    hidden: Float[np.ndarray, "positions hidden"]
    """After the final norm."""
    layers: Float[np.ndarray, "positions layers hidden"]
    routes: Routes | None = None
    choices: Choices = Choices({}, {})


def recorded_positions(config: ModelConfig, layers: int, tokens: int) -> Positions:
    """Every position, or evenly spread ones where all would take too much memory."""
    room = _TRACE_BYTES // (4 * (config.vocab_size + (2 * layers + 1) * config.hidden_size))
    return np.linspace(0, tokens - 1, min(tokens, max(room, _LEAST_POSITIONS))).round().astype(np.int32)


def run_whole(model: MiniMax, tokens: Tokens, positions: Positions) -> Trace:
    """With no cache, and so with none of the code that writes, reads or decodes from one."""

    @jax.jit
    def run(model: MiniMax, tokens: Array) -> tuple[Array, Array]:
        hidden = forward(model, Sequences(tokens[None]).batch(model.config, model.mesh), None)[0][positions]
        return whole_logits(model, hidden), hidden

    recorder = Recorder(len(tokens), positions)
    logits, hidden = jax.device_get(run(recorder.attach(model), jnp.asarray(tokens)))
    return Trace(logits, hidden, *recorder.take())


class Feeder:
    """Gives one sequence to the engine's runner, in chunks or token by token."""

    def __init__(
        self, model: MiniMax, capacity: Capacity, tokens: Tokens, positions: Positions, replay: Choices | None = None
    ) -> None:
        # With two chunks at least, a state is carried; with the last pages in reverse, the table is followed.
        self.chunk = min(capacity.max_num_batched_tokens, -(-len(tokens) // 2))
        self.slot, pages = capacity.max_num_seqs - 1, list(range(capacity.pages))[::-1][: pages_for(len(tokens))]
        params, key = SamplingParams(temperature=0), np.zeros(2, np.uint32)
        self._sequence = Sequence(tokens.tolist(), params, key, len(tokens), self.chunk, ReplyText(None, params))
        self._sequence.pages, self._sequence.slot, self._sequence.prompt_logits = pages, self.slot, []

        self._positions, self._recorder = positions, Recorder(len(tokens), positions)
        self._runner = Runner(self._recorder.attach(model, replay), capacity, ALONE)
        self.described = self._runner.programs.state.caches

    @property
    def caches(self) -> LayerCaches:
        return self._runner.state.caches

    @caches.setter
    def caches(self, caches: LayerCaches) -> None:
        self._runner.state = self._runner.state._replace(caches=caches)

    def run(self, *, decode: bool) -> Trace:
        """A decoding step's logits are those that its sampler gets, and a prompt's are `prompt_logprobs`'s."""
        logits, hidden, count, width = [], [], len(self._sequence.tokens), 1 if decode else self.chunk
        for start in range(0, count, width):
            outputs = self.step(start, min(start + width, count), decode=decode)
            first, last = np.searchsorted(self._positions, [start, start + width])
            hidden.append(np.asarray(outputs.hidden)[self._positions[first:last] - start])
            if decode:
                logits += [np.array(outputs.logits)[:1] for _ in range(first, last)]
            else:
                scored = self._runner.score(hidden[-1], np.zeros(last - first, np.int32))
                logits += [np.asarray(block)[:rows] for block, _, rows in scored]
        return Trace(np.concatenate(logits), np.concatenate(hidden), *self._recorder.take())

    def step(self, start: int, end: int, *, decode: bool) -> Outputs:
        chunks = [Chunk(self._sequence, start, end, True, self.slot, self.slot)]
        self._runner.forward(chunks, decode=decode)
        return self._runner.sample(chunks, [self.slot])
