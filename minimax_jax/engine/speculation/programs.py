"""The jitted programs that speculation adds to a step."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from minimax_jax.engine.speculation import steps
from minimax_jax.engine.speculation.proposer import Proposer, Target
from minimax_jax.engine.worker.steps import State
from minimax_jax.model.sharding import sharding
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import taking_flat_weights
from pallas_kernels.common.compat import compiler_options


def shared_with(model: MiniMax) -> Target:
    return Target(model.embed_tokens, model.embed_tokens if model.lm_head is None else model.lm_head)


class DraftPrograms:
    """`update` and `propose` take `weights` first. `commit` takes none."""

    def __init__(self, model: MiniMax, proposer: Proposer, state: State) -> None:
        self.weights, self.structure = jax.tree.flatten((proposer, shared_with(model)))
        caches, drafting = jax.tree.map(lambda array: array.sharding, (state.caches, state.drafting))
        self.update, self.propose = _proposer_programs(self.structure, drafting, model.mesh)
        self.commit = _commit_program(model.config, model.mesh, model.kernels, caches)


@functools.lru_cache(maxsize=16)
def _proposer_programs(structure: Any, cache: Any, mesh: jax.sharding.Mesh) -> tuple[Any, ...]:
    specs = jax.tree.map(lambda placed: placed.spec, cache)
    placed = cache, sharding(mesh, ("batch",)), sharding(mesh)

    def jit(function: Callable[..., Any], **options: Any) -> Any:
        program = taking_flat_weights(structure, function, mesh=mesh, specs=specs)
        return jax.jit(program, compiler_options=compiler_options(mesh), **options)

    return (
        jit(steps.update, donate_argnums=1, out_shardings=cache),
        jit(steps.propose, donate_argnums=(1, 3), static_argnums=5, out_shardings=placed),
    )


@functools.lru_cache(maxsize=16)
def _commit_program(config: Any, mesh: Any, kernels: Any, caches: Any) -> Any:
    return jax.jit(
        functools.partial(steps.commit, config, mesh, kernels),
        donate_argnums=0,
        out_shardings=caches,
        compiler_options=compiler_options(mesh),
    )
