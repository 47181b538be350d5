"""The jitted steps of one model, real or described."""

from collections.abc import Callable
from typing import Any

import jax

from minimax_jax.engine import steps
from minimax_jax.engine.buckets import Bucket
from minimax_jax.engine.packing import pack
from minimax_jax.engine.sizing import Capacity, describe_state
from minimax_jax.model.stack import MiniMax
from minimax_jax.sharding import sharding
from pallas_kernels.compat import compiler_options


class Programs:
    """They take the model's weights as a flat list of arguments."""

    def __init__(self, model: MiniMax, capacity: Capacity) -> None:
        # Flattening a deep module takes milliseconds, so it is done once and not at every step.
        self.weights, structure = jax.tree.flatten(model)
        self.state = describe_state(
            model, capacity.kv_dtype, pages=capacity.pages, slots=capacity.max_num_seqs, snapshots=capacity.snapshots
        )
        # Naming the shardings of the results keeps the next call's arguments spelled the same.
        placed, everywhere = jax.tree.map(lambda x: x.sharding, self.state), sharding(model.mesh)

        def with_weights(function: Callable[..., Any]) -> Callable[..., Any]:
            def program(weights: list[jax.Array], *args: Any, **options: Any) -> Any:
                return function(jax.tree.unflatten(structure, weights), *args, **options)

            program.__name__ = function.__name__
            return program

        self.step = jax.jit(
            with_weights(steps.step),
            static_argnames="decode",
            donate_argnums=1,
            out_shardings=(placed, everywhere),
            compiler_options=compiler_options(model.mesh.devices.flat[0].device_kind),
        )
        self.score = jax.jit(with_weights(steps.score), out_shardings=everywhere)
        self.remember = jax.jit(steps.remember, donate_argnums=0, out_shardings=placed.history)
        self.allow = jax.jit(lambda allowed: allowed, out_shardings=placed.allowed)

    def lower_step(self, bucket: Bucket, table_width: int) -> jax.stages.Lowered:
        """It needs no cache. Once it is compiled, `step` finds it."""
        return self.step.lower(self.weights, self.state, pack([], bucket, table_width), decode=bucket.decode)
