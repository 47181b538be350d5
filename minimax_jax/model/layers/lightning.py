"""The lightning mixer: linear attention whose state decays at a fixed rate per head."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float32

from convert.config.model import ModelConfig
from minimax_jax.model.batch import Batch, Hidden
from minimax_jax.model.cache import StatePool
from minimax_jax.model.layers.linear import Linear
from minimax_jax.model.layers.norm import RMSNorm
from minimax_jax.model.sharding import shard_index
from minimax_jax.model.weights import Blueprint
from pallas_kernels.lightning import lightning_decode, lightning_prefill

# MiniMax's code fixes this norm's epsilon, whatever the config's `rms_norm_eps` is.
OUTPUT_NORM_EPS = 1e-6


def decay_slopes(config: ModelConfig, layer: int) -> Float32[np.ndarray, " heads"]:
    """ALiBi's slopes, shrinking with depth. They are no weights, so that no cast of the model can round them."""

    def geometric(heads: int) -> np.ndarray:
        return 2.0 ** (-8 * np.arange(1, heads + 1) / heads)

    power_of_two = 1 << (config.num_heads.bit_length() - 1)
    slopes = np.concatenate([geometric(power_of_two), geometric(2 * power_of_two)[::2]])[: config.num_heads]
    return (slopes * (1 - layer / max(config.num_layers - 1, 1) + 1e-5)).astype(np.float32)


class LightningAttention(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.head_dim = blueprint.config.head_dim
        self.dtype = blueprint.dtype
        self.kernels = blueprint.kernels
        self.qkv_proj = Linear(blueprint / "qkv_proj", ("heads", None))
        self.output_gate = Linear(blueprint / "output_gate", ("heads", None))
        self.norm = RMSNorm(blueprint / "norm", "heads", OUTPUT_NORM_EPS)
        self.out_proj = Linear(blueprint / "out_proj", (None, "heads"))

    def __call__(
        self, h: Hidden, batch: Batch, pool: StatePool | None, slopes: Float32[Array, " all_heads"]
    ) -> tuple[Hidden, StatePool | None]:
        """This device's heads' part of the output, and the pool with each row's new state in it."""
        tokens, dim = h.shape[0], self.head_dim
        qkv = jax.nn.silu(self.qkv_proj(h)).astype(self.dtype).reshape(tokens, -1, 3, dim)
        q, k, v = jnp.unstack(qkv, axis=2)
        heads = q.shape[1]
        slopes = slopes.reshape(-1, heads)[shard_index("heads")]

        # With no cache, every index is -1 and the op touches no row of this stand-in.
        states = jnp.zeros((1, heads, dim, dim), jnp.float32) if pool is None else pool
        indices = batch.initial_index, batch.final_index
        if batch.decode:
            out, states = lightning_decode(q, k, v, slopes, states, *indices, kernels=self.kernels)
        else:
            spans = batch.starts, batch.lengths
            out, states = lightning_prefill(q, k, v, slopes, states, *spans, *indices, kernels=self.kernels)

        out = jax.nn.sigmoid(self.output_gate(h)) * self.norm(out.reshape(tokens, -1))
        return self.out_proj(out), None if pool is None else states
