"""The settings that make one model definition into a particular MiniMax model."""

from dataclasses import dataclass
from typing import Literal

Mixer = Literal["lightning", "softmax"]


@dataclass(frozen=True)
class Residual:
    """A sublayer's output is `alpha * residual + beta * f(h)`."""

    alpha: float = 1.0
    beta: float = 1.0


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that the maths depends on, whichever way `config.json` spelled it."""

    vocab_size: int
    hidden_size: int
    mixers: tuple[Mixer, ...]
    """One entry per layer."""
    norm_eps: float
    tied_embeddings: bool
    max_positions: int | None
    """The longest context that the model claims. It is a limit, and never the size of anything."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    qk_norm: Literal["none", "projection"]
    """With "projection", one norm spans all query heads and one all key heads."""

    post_norm: bool
    """Whether the residual is the norm's output instead of its input."""
    lightning_residual: Residual
    softmax_residual: Residual
    mlp_residual: Residual

    num_experts: int
    experts_per_token: int
    expert_width: int
    router: Literal["softmax", "sigmoid"]
    router_bias: bool

    weight_block: tuple[int, int] | None
    """The rows and columns that share one scale in FP8 weights, or None if the config names no quantisation."""

    @property
    def num_layers(self) -> int:
        return len(self.mixers)
