"""The mixture of experts. Every device routes every token, then computes the ones that chose its own experts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float32, Int

from minimax_jax.model.batch import Hidden
from minimax_jax.model.layers.linear import Linear, product_options
from minimax_jax.model.layers.mlp import MLP, activation
from minimax_jax.model.sharding import shard_index
from minimax_jax.model.weights import Blueprint, Frozen
from pallas_kernels.matmul import MLPWeights, mlp, routed_mlp
from pallas_kernels.router import choose_experts, expert_scores


class Router(nnx.Module):
    """Float32 throughout: experts' scores often differ by less than 16 bits can tell."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.config = blueprint.config
        self.kernels = blueprint.kernels
        self.weight = blueprint.declare("weight", (None, None), jnp.float32)

    def __call__(
        self, h: Hidden, bias: Float32[Array, "*tokens experts"] | None, **numbering: Any
    ) -> tuple[Int[Array, "tokens chosen"], Float32[Array, "tokens chosen"]]:
        """The experts that each token chooses, and their routing weights, as `choose_experts` gives them."""
        count, scoring = self.config.experts_per_token, self.config.router
        return choose_experts(h, self.weight[...], bias, count, scoring, **numbering, kernels=self.kernels)

    def scores(self, h: Hidden) -> Float32[Array, "tokens experts"]:
        return expert_scores(h, self.weight[...], self.config.router)


class Experts(nnx.Module):
    """This device's experts, or its slice of their width."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.w1 = Linear(blueprint / "w1", ("experts", "expert_width", None))
        self.w3 = Linear(blueprint / "w3", ("experts", "expert_width", None))
        self.w2 = Linear(blueprint / "w2", ("experts", None, "expert_width"))

    @property
    def weights(self) -> MLPWeights:
        return MLPWeights(gate=self.w1.matrix, up=self.w3.matrix, down=self.w2.matrix)


class MoE(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.config = blueprint.config
        self.dtype = blueprint.dtype
        self.gate = Router(blueprint / "gate")
        self.experts = Experts(blueprint / "experts")
        self.shared_experts = MLP(blueprint / "shared_experts") if self.config.shared_width else None
        if self.config.router_bias:
            self.e_score_correction_bias = blueprint.declare("e_score_correction_bias", (None,), jnp.float32, Frozen)

    def __call__(self, h: Hidden, live: Bool[Array, " tokens"]) -> Hidden:
        """This device's part of the output. Tokens that are not live go to no expert and cost nothing."""
        routed = self.config.routed_scale * self._routed(h, live)
        return routed if self.shared_experts is None else routed + self.shared_experts(h)

    def imbalance(self, h: Hidden, live: Bool[Array, " tokens"]) -> Float32[Array, ""]:
        """Switch Transformer's load-balancing loss, which is 1 when the experts share the tokens evenly."""
        count, scores, weights = self.config.num_experts, self.gate.scores(h), (live / live.sum())[:, None]
        load = (weights * jax.nn.one_hot(self.gate(h, self._bias)[0], count).mean(1)).sum(0)
        importance = (weights * scores / scores.sum(-1, keepdims=True)).sum(0)
        return count * (load * importance).sum()

    @property
    def _bias(self) -> Float32[Array, " experts"] | None:
        return self.e_score_correction_bias[...] if self.config.router_bias else None

    def _routed(self, h: Hidden, live: Bool[Array, " tokens"]) -> Hidden:
        config, weights = self.config, self.experts.weights
        options = product_options(self.experts.w1, self.experts.w2, self.experts.w3)
        if config.num_experts == 1:
            return mlp(
                h.astype(self.dtype), jax.tree.map(lambda stack: stack[0], weights), activation(config), **options
            )
        chosen, routing_weights = self.gate(
            h, self._bias, first=shard_index("experts") * weights.gate.shape[0], live=live
        )
        options |= {"total_experts": config.num_experts, "dtype": self.dtype}
        return routed_mlp(h, chosen, routing_weights, weights, activation(config), **options)
