"""The jitted steps of one model, real or described. Engines whose models differ only in values share them."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from minimax_jax.engine.sizing import Capacity, describe_state
from minimax_jax.engine.worker import steps
from minimax_jax.model.sharding import sharding
from minimax_jax.model.stack import MiniMax
from pallas_kernels.common.compat import compiler_options


class Programs:
    """They take the model's weights as a flat list of arguments."""

    def __init__(self, model: MiniMax, capacity: Capacity) -> None:
        # Flattening a deep module takes milliseconds, so it is done once and not at every step.
        self.weights, structure = jax.tree.flatten(model)
        self.state = describe_state(
            model, capacity.kv_dtype, pages=capacity.pages, slots=capacity.max_num_seqs, snapshots=capacity.snapshots
        )
        self._mesh, self._vocabulary = model.mesh, model.vocabulary
        # Naming the shardings of the results keeps the next call's arguments spelled the same.
        caches, everywhere = jax.tree.map(lambda x: x.sharding, self.state.caches), sharding(model.mesh)
        self.forward, self.score = _model_programs(structure, caches, everywhere)
        self.sample, self.remember, self.allow = _sampler_programs(everywhere)

    def step(self, state: steps.State, inputs: steps.Inputs, *, decode: bool) -> tuple[steps.State, steps.Outputs]:
        caches, logits, hidden = self.forward(self.weights, state.caches, state.latest, inputs, decode=decode)
        state, tokens, scores = self.sample(*self._for_sampler(state, logits, inputs))
        return state._replace(caches=caches), steps.Outputs(tokens, scores, hidden, logits)

    def compile_step(self, inputs: steps.Inputs, *, decode: bool) -> list[jax.stages.Compiled]:
        """The model's program and the sampler's, which `step` then finds. This needs no cache."""
        state, shape = self.state, (len(inputs.slots), self._vocabulary.size)
        logits = jax.ShapeDtypeStruct(shape, "float32", sharding=sharding(self._mesh))
        forward = self.forward.lower(self.weights, state.caches, state.latest, inputs, decode=decode)
        return [forward.compile(), self.sample.lower(*self._for_sampler(state, logits, inputs)).compile()]

    def _for_sampler(self, state: steps.State, logits: Any, inputs: Any) -> tuple[Any, ...]:
        """Without what it does not read, whose shapes would only make more programs of it."""
        return state._replace(caches=()), logits, inputs._replace(tokens=None, page_table=None), self._vocabulary


@functools.lru_cache(maxsize=16)
def _model_programs(structure: Any, caches: Any, everywhere: jax.NamedSharding) -> tuple[Any, Any]:
    def with_weights(function: Callable[..., Any]) -> Callable[..., Any]:
        def program(weights: list[jax.Array], *args: Any, **options: Any) -> Any:
            return function(jax.tree.unflatten(structure, weights), *args, **options)

        program.__name__ = function.__name__
        return program

    forward = jax.jit(
        with_weights(steps.forward_step),
        static_argnames="decode",
        donate_argnums=1,
        out_shardings=(caches, everywhere, everywhere),
        compiler_options=compiler_options(everywhere.mesh),
    )
    return forward, jax.jit(with_weights(steps.score), out_shardings=everywhere)


@functools.cache
def _sampler_programs(everywhere: jax.NamedSharding) -> tuple[Any, Any, Any]:
    jit = functools.partial(jax.jit, out_shardings=everywhere, compiler_options=compiler_options(everywhere.mesh))
    sample = jit(steps.sample_step, static_argnums=3, donate_argnums=0)
    return sample, jit(steps.remember, donate_argnums=0), jit(lambda allowed: allowed)
