"""The mixture of experts. Each group routes its own tokens, and each device computes all that chose its experts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int

from minimax_jax.model.batch import Hidden
from minimax_jax.model.collectives import gather_tokens, scatter_tokens, shard_index
from minimax_jax.model.layers.linear import Linear, product_options
from minimax_jax.model.layers.mlp import MLP, activation
from minimax_jax.model.sharding import ways
from minimax_jax.model.weights import Blueprint, Frozen
from pallas_kernels.matmul import MLPWeights, mlp, routed_mlp
from pallas_kernels.router import choose_experts, expert_scores

Chosen = Int[Array, "tokens chosen"]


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
        experts = "experts" if blueprint.config.num_experts > 1 else None  # Each group has a copy of a lone one.
        self.w1 = Linear(blueprint / "w1", (experts, "expert_width", None))
        self.w3 = Linear(blueprint / "w3", (experts, "expert_width", None))
        self.w2 = Linear(blueprint / "w2", (experts, None, "expert_width"))

    @property
    def weights(self) -> MLPWeights:
        return MLPWeights(gate=self.w1.matrix, up=self.w3.matrix, down=self.w2.matrix)


class MoE(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.config = blueprint.config
        self.dtype = blueprint.dtype
        self.gate = Router(blueprint / "gate")
        self.experts = Experts(blueprint / "experts")
        self.spans_groups = ways(blueprint.mesh, "batch") > 1 and self.config.num_experts > 1
        width = self.config.shared_width
        self.shared_experts = MLP(blueprint / "shared_experts", width) if width else None
        if self.config.router_bias:
            self.e_score_correction_bias = blueprint.declare("e_score_correction_bias", (None,), jnp.float32, Frozen)

    def __call__(self, h: Hidden, live: Bool[Array, " tokens"], forced: Chosen | None = None) -> Hidden:
        """This device's part of the output. Tokens that are not live go to no expert and cost nothing."""
        shared = self.shared_experts
        if not self.spans_groups:
            routed = self.config.routed_scale * self._routed(h, live, forced)
            return routed if shared is None else routed + shared(h)
        # Routing comes first, since it needs float32 and the tokens travel in the model's dtype.
        choices = self.route(h, live, forced)
        tokens, chosen, routing_weights = map(gather_tokens, (h.astype(self.dtype), *choices))
        routed = self.config.routed_scale * self._multiply(tokens, chosen - self._first, routing_weights)
        if shared is not None and shared.spans_groups:
            return scatter_tokens(routed + shared.multiply(tokens), self.dtype)
        return scatter_tokens(routed, self.dtype) + (0 if shared is None else shared(h))

    @jax.named_scope("router")
    def route(
        self, h: Hidden, live: Bool[Array, " tokens"], forced: Chosen | None, first: Int[ArrayLike, ""] = 0
    ) -> tuple[Chosen, Float32[Array, "tokens chosen"]]:
        """Only the choice is ever forced. The routing weights are the router's own, and so have its gradient."""
        if forced is None:
            return self.gate(h, self._bias, first=first, live=live)
        chosen = jnp.where((forced >= 0).all(1, keepdims=True), forced, self.gate(h, self._bias)[0])
        scores = jnp.take_along_axis(self.gate.scores(h), chosen, axis=1)
        return jnp.where(live[:, None], chosen - first, -1), scores / scores.sum(1, keepdims=True)

    def imbalance(self, h: Hidden, live: Bool[Array, " tokens"]) -> Float32[Array, ""]:
        """Switch Transformer's load-balancing loss, which is 1 when the experts share the tokens evenly."""
        count, scores, weights = (
            self.config.num_experts,
            self.gate.scores(h),
            (live / jnp.maximum(live.sum(), 1))[:, None],
        )
        load = (weights * jax.nn.one_hot(self.gate(h, self._bias)[0], count).mean(1)).sum(0)
        importance = (weights * scores / scores.sum(-1, keepdims=True)).sum(0)
        return count * (load * importance).sum()

    @property
    def _bias(self) -> Float32[Array, " experts"] | None:
        return self.e_score_correction_bias[...] if self.config.router_bias else None

    @property
    def _first(self) -> Int[Array, ""]:
        """Of this device's experts."""
        return shard_index("experts") * self.experts.weights.gate.shape[0]

    @property
    def _options(self) -> dict[str, Any]:
        return product_options(self.experts.w1, self.experts.w2, self.experts.w3)

    def _routed(self, h: Hidden, live: Bool[Array, " tokens"], forced: Chosen | None) -> Hidden:
        if self.config.num_experts == 1:
            weights = jax.tree.map(lambda stack: stack[0], self.experts.weights)
            return mlp(h.astype(self.dtype), weights, activation(self.config), **self._options)
        return self._multiply(h, *self.route(h, live, forced, self._first))

    def _multiply(self, h: Float[Array, "tokens hidden"], chosen: Array, routing_weights: Array) -> Hidden:
        options: Any = self._options | {"total_experts": self.config.num_experts, "dtype": self.dtype}
        return routed_mlp(h, chosen, routing_weights, self.experts.weights, activation(self.config), **options)
