"""The lightning mixer: linear attention whose state decays at a fixed rate per head."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32

from convert.config.model import ModelConfig
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import StatePool, Uncommitted
from minimax_jax.model.collectives import group_size, shard_index, sum_over_group
from minimax_jax.model.layers.linear import Linear, Projections
from minimax_jax.model.layers.norm import RMSNorm, head_squares
from minimax_jax.model.weights import Blueprint
from pallas_kernels.common.launches import fusible_sum
from pallas_kernels.lightning import activate, activate_and_decode, lightning_prefill, lightning_verify

# MiniMax's code fixes this norm's epsilon, whatever the config's `rms_norm_eps` is.
OUTPUT_NORM_EPS = 1e-6


def decay_slopes(config: ModelConfig, layer: int) -> Float32[np.ndarray, " heads"]:
    """ALiBi's slopes, shrinking with depth. They are no weights, so that no cast of the model can round them."""

    def geometric(heads: int) -> np.ndarray:
        return 2.0 ** (-8 * np.arange(1, heads + 1) / heads)

    power_of_two = 1 << (config.num_heads.bit_length() - 1)
    slopes = np.concatenate([geometric(power_of_two), geometric(2 * power_of_two)[::2]])[: config.num_heads]
    return (slopes * (1 - layer / max(config.num_layers - 1, 1) + 1e-5)).astype(np.float32)


def own_slopes(slopes: Float32[Array, " all_heads"], heads: int) -> Float32[Array, " heads"]:
    """Inside `shard_map`: those of this device's heads."""
    return lax.dynamic_slice_in_dim(slopes, shard_index("heads") * heads, heads)


class LightningAttention(Projections):
    def __init__(self, blueprint: Blueprint) -> None:
        self.head_dim = blueprint.config.head_dim
        self.dtype = blueprint.dtype
        self.kernels = blueprint.kernels
        self.qkv_proj = Linear(blueprint / "qkv_proj", ("heads", None))
        self.output_gate = Linear(blueprint / "output_gate", ("heads", None))
        self.projections = ("qkv_proj", "output_gate")
        self.norm = RMSNorm(blueprint / "norm", "heads", OUTPUT_NORM_EPS)
        self.out_proj = Linear(blueprint / "out_proj", (None, "heads"))

    def __call__(
        self, h: Hidden, batch: Batch, pool: StatePool | None, slopes: Float32[Array, " all_heads"]
    ) -> tuple[Hidden, StatePool | Uncommitted | None]:
        """This device's heads' part of the output, and the pool with each row's new state in it, unless it verifies."""
        projected, dim, kernels = self.project(h), self.head_dim, self.kernels
        heads = projected.shape[1] // (4 * dim)
        first_head, gate = shard_index("heads") * heads, projected[:, 3 * heads * dim :]

        def decode(batch: Batch, states: StatePool, projected: Array) -> tuple[Array, StatePool, Array]:
            indices = batch.initial_index, batch.final_index
            return activate_and_decode(projected, slopes, first_head, states, *indices, self.dtype, kernels=kernels)

        def activated(projected: Array) -> tuple[Array, ...]:
            return *activate(projected, heads, dim, self.dtype), own_slopes(slopes, heads)

        def mix(batch: Batch, states: StatePool, projected: Array) -> tuple[Array, StatePool]:
            if batch.decode:
                return decode(batch, states, projected)[:2]
            q, k, v, own = activated(projected)
            table = batch.starts, batch.lengths, batch.initial_index, batch.final_index
            return lightning_prefill(q, k, v, own, states, *table, kernels=kernels)

        # With no cache, every index is -1 and the op touches no row of this stand-in.
        states: Any = jnp.zeros((1, heads, dim, dim), jnp.float32) if pool is None else pool
        if batch.verifies:
            *qkv, own = activated(projected)
            q, k, v = map(batch.by_row, qkv)
            out = lightning_verify(q, k, v, own, states, batch.initial_index, kernels=kernels).reshape(len(h), -1)
            states, squares = Uncommitted(states, k, v), head_squares(out, dim)
        elif batch.decode:
            out, states, squares = decode(batch, states, projected)
        else:
            out, states = batch.by_phase(mix, states, projected)
            squares = head_squares(out, dim)
        mean_square = fusible_sum(sum_over_group(squares), 1)[:, None] / (heads * dim * group_size())
        out = jax.nn.sigmoid(gate) * self.norm(out.reshape(len(h), -1), mean_square)
        return self.out_proj.partial_sum(out), None if pool is None else states
