"""From a router's logits to each token's experts and their routing weights."""

from pallas_kernels.router.ops import choose_experts
from pallas_kernels.router.xla import expert_scores

__all__ = ["choose_experts", "expert_scores"]
