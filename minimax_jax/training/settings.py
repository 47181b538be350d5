"""The options of a fine-tuning run."""

import math
import numbers
from dataclasses import dataclass

from minimax_jax.errors import InputError, check_integer

LORA_RANK = 16
LORA_RATE, FULL_RATE = 1e-3, 2e-5


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides the result, beside the model and the data. `finetune` explains each field."""

    steps: int
    learning_rate: float | None
    lora_rank: int | None
    full: bool
    batch_tokens: int | None
    accumulation: int
    warmup_steps: int | None
    weight_decay: float
    max_grad_norm: float
    load_balancing: float | None
    held_out: float | None
    seed: int

    def __post_init__(self) -> None:
        for name, least in [("steps", 1), ("accumulation", 1), ("seed", 0)]:
            check_integer(name, getattr(self, name), least=least)
        for name, least in [("lora_rank", 1), ("batch_tokens", 2), ("warmup_steps", 0)]:
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least=least)
        for name in ("learning_rate", "max_grad_norm", "weight_decay", "load_balancing", "held_out"):
            value, positive = getattr(self, name), name in ("learning_rate", "max_grad_norm")
            if value is None and name not in ("max_grad_norm", "weight_decay"):
                continue
            if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf or (positive and not value):
                raise InputError(f"{name} must be a number {'above' if positive else 'of at least'} 0, not {value!r}.")
        if not isinstance(self.full, bool):
            raise InputError(f"full must be True or False, not {self.full!r}.")
        if self.held_out and self.held_out >= 1:
            raise InputError(f"held_out is a share of the data, so it must be below 1, not {self.held_out}.")
        if self.warm_up >= self.steps:
            raise InputError(f"warmup_steps is {self.warm_up}, which leaves none of the {self.steps} steps. Lower it.")
        if self.full and self.lora_rank is not None:
            raise InputError("lora_rank is for LoRA, and full trains every weight in its place. Give one of the two.")
        if self.load_balancing is not None and not self.full:
            raise InputError("load_balancing acts on routers, which train only with full. Leave it out, or add that.")

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (FULL_RATE if self.full else LORA_RATE)

    @property
    def warm_up(self) -> int:
        return self.steps // 10 if self.warmup_steps is None else self.warmup_steps

    @property
    def balancing(self) -> float:
        """The default is the `router_aux_loss_coef` of MiniMax's configs."""
        return 1e-3 * self.full if self.load_balancing is None else self.load_balancing
