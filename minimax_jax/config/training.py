"""The options of a fine-tuning run."""

import math
import numbers
import os
from dataclasses import dataclass
from pathlib import Path

from minimax_jax.config.declaring import Options, option
from minimax_jax.errors import InputError

LORA_RANK = 16
LORA_RATE, FULL_RATE = 1e-3, 2e-5


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    title = "Training"
    steps: int = option(100, "Updates to make.", least=1)
    learning_rate: float | None = option(None, "Its peak.", "1e-3, or 2e-5 with --full")
    lora_rank: int | None = option(None, "The adapter's rank.", "16, or that of the model's adapter", least=1)
    full: bool = option(False, "Train the weights themselves, in place of an adapter.")
    batch_tokens: int | None = option(None, "Tokens in a batch.", "1024, or as the data needs", least=2)
    accumulation: int = option(1, "Batches in a step.", least=1)
    warmup_steps: int | None = option(None, "Steps in which the rate rises.", "a tenth", least=0)
    weight_decay: float = option(0.01, "AdamW's.")
    max_grad_norm: float = option(1.0, "Clip gradients to this.")
    load_balancing: float | None = option(None, "The weight of that loss, with --full.", "0.001")
    held_out: float | None = option(None, "The share of lines to measure on.", "0.05, from 20 lines")
    eval_data: str | os.PathLike[str] | None = option(None, "A file to measure on, in place of those.", type=Path)
    save_every: int | None = option(None, "Steps between checkpoints and held-out losses.", "a fifth", least=1)
    seed: int = option(0, "Decides the data's order, the lines held out and a new adapter.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("learning_rate", "max_grad_norm", "weight_decay", "load_balancing", "held_out"):
            value, positive = getattr(self, name), name in ("learning_rate", "max_grad_norm")
            if value is None and name not in ("max_grad_norm", "weight_decay"):
                continue
            if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf or (positive and not value):
                raise InputError(f"{name} must be a number {'above' if positive else 'of at least'} 0, not {value!r}.")
        if self.eval_data is not None and self.held_out is not None:
            raise InputError("eval_data takes the place of held_out. Give one of the two.")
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
