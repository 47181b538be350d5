"""The mixture of experts. Every device routes every token, then computes the ones that chose its own experts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from minimax_jax.model.linear import Linear
from minimax_jax.model.weights import Blueprint, Frozen
from minimax_jax.sharding import shard_index
from pallas_kernels.matmul.dense import matmul
from pallas_kernels.matmul.quantized import Weight
from pallas_kernels.matmul.tiles import sort_into_tiles, tile_size
from pallas_kernels.matmul.xla import grouped_matmul


class Router(nnx.Module):
    """Float32 throughout: experts' scores often differ by less than 16 bits can tell."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.config = blueprint.config
        self.weight = blueprint.declare("weight", (None, None), jnp.float32)

    def __call__(
        self, h: Float32[Array, "tokens hidden"], bias: Float32[Array, " experts"] | float
    ) -> tuple[Int[Array, "tokens chosen"], Float32[Array, "tokens chosen"]]:
        """The experts that each token chooses, and their shares. The bias counts only for choosing."""
        logits = matmul(h, self.weight[...])
        scores = jax.nn.softmax(logits) if self.config.router == "softmax" else jax.nn.sigmoid(logits)
        _, chosen = lax.top_k(scores + bias, self.config.experts_per_token)
        shares = jnp.take_along_axis(scores, chosen, axis=-1)
        return chosen, shares / shares.sum(-1, keepdims=True)


class Experts(nnx.Module):
    """This device's experts, or its slice of their width."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.dtype = blueprint.dtype
        self.total = blueprint.config.num_experts
        self.w1 = Linear(blueprint / "w1", ("experts", "expert_width", None))
        self.w3 = Linear(blueprint / "w3", ("experts", "expert_width", None))
        self.w2 = Linear(blueprint / "w2", ("experts", None, "expert_width"))

    def __call__(
        self, h: Float32[Array, "tokens hidden"], chosen: Int[Array, "tokens chosen"]
    ) -> Float32[Array, "tokens chosen hidden"]:
        """Each chosen expert's output, or zeros where the expert is negative or on another device."""
        held, (tokens, per_token) = self.w1.weight.shape[0], chosen.shape
        size = 1 if tokens == 1 else tile_size(chosen.size / self.total)
        tiles = sort_into_tiles(chosen.ravel() - shard_index("experts") * held, held, size)

        x = h.astype(self.dtype).at[tiles.sources // per_token].get(mode="fill", fill_value=0)
        y = self._mlp(x, lambda x, weights: grouped_matmul(x, weights, tiles.groups))
        return y.reshape(-1, h.shape[1]).at[tiles.places.reshape(chosen.shape)].get(mode="fill", fill_value=0)

    def dense(self, h: Float32[Array, "tokens hidden"]) -> Float32[Array, "tokens hidden"]:
        """The output of a sole expert, which needs no routing."""
        return self._mlp(h.astype(self.dtype), lambda x, weights: matmul(x, jax.tree.map(lambda w: w[0], weights)))

    def _mlp(
        self, x: Float[Array, "... hidden"], product: Callable[[Array, Weight], Array]
    ) -> Float32[Array, "... hidden"]:
        neurons = jax.nn.silu(product(x, self.w1.matrix)) * product(x, self.w3.matrix)
        return product(neurons.astype(self.dtype), self.w2.matrix)


class MoE(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.biased = blueprint.config.router_bias
        self.gate = Router(blueprint / "gate")
        self.experts = Experts(blueprint / "experts")
        if self.biased:
            self.e_score_correction_bias = blueprint.declare("e_score_correction_bias", (None,), jnp.float32, Frozen)

    def __call__(
        self, h: Float32[Array, "tokens hidden"], live: Bool[Array, " tokens"]
    ) -> Float32[Array, "tokens hidden"]:
        """This device's part of the output. Tokens that are not live go to no expert and cost nothing."""
        if self.experts.total == 1:
            return self.experts.dense(h)
        chosen, shares = self.gate(h, self.e_score_correction_bias[...] if self.biased else 0.0)
        outputs = self.experts(h, jnp.where(live[:, None], chosen, -1))
        return jnp.sum(shares[..., None] * outputs, axis=1)
