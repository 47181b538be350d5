"""The weights that a step reads."""

from collections.abc import Callable

from convert.tensors.vision import VISION
from minimax_jax.model.cache import bytes_per_device
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import named_weights


def weights_read(model: MiniMax) -> Callable[[int], float]:
    """From a step's tokens to a device's bytes, with tokens routed at random and the chosen experts spread evenly."""
    sizes = {
        name: bytes_per_device(weight) for name, weight in named_weights(model).items() if not name.startswith(VISION)
    }
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    others = sum(sizes.values()) - experts - (model.lm_head is not None) * sizes["embed_tokens.weight"]
    missed = 1 - model.config.experts_per_token / model.config.num_experts
    return lambda tokens: others + experts * (1 - missed**tokens)
