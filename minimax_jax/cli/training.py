"""The `finetune` command."""

import functools
import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from minimax_jax.cli.options import Flags, Model, ModelFlags, expand_flags, flag
from minimax_jax.training import run

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 2
_flag = functools.partial(flag, "Training")


@dataclass(frozen=True)
class TrainingFlags(Flags):
    steps: Annotated[int | None, _flag("Updates to make.", "100")] = None
    learning_rate: Annotated[float | None, _flag("Its peak.", "1e-3, or 2e-5 with --full")] = None
    lora_rank: Annotated[int | None, _flag("The adapter's rank.", "16")] = None
    full: Annotated[bool, _flag("Train the weights themselves, in place of an adapter.")] = False
    batch_tokens: Annotated[int | None, _flag("Tokens in a batch.", "1024, or as the data needs")] = None
    accumulation: Annotated[int | None, _flag("Batches in a step.", "1")] = None
    warmup_steps: Annotated[int | None, _flag("Steps in which the rate rises.", "a tenth")] = None
    weight_decay: Annotated[float | None, _flag("AdamW's.", "0.01")] = None
    max_grad_norm: Annotated[float | None, _flag("Clip gradients to this.", "1")] = None
    load_balancing: Annotated[float | None, _flag("The weight of that loss, with --full.", "0.001")] = None
    held_out: Annotated[float | None, _flag("Share of lines to measure on.", "0.05, from 20 lines")] = None
    eval_data: Annotated[Path | None, _flag("A file to measure on, in place of those.")] = None
    save_every: Annotated[int | None, _flag("Steps between checkpoints.", "a fifth")] = None
    seed: Annotated[int | None, _flag("Decides the data's order and a new adapter.", "0")] = None


@expand_flags
def finetune(
    model: Model,
    training: TrainingFlags,
    placing: ModelFlags,
    data: Annotated[Path, typer.Option(help='JSON Lines, each with "text" or "messages".', metavar="FILE")],
    output: Annotated[str, typer.Option(help="The folder to create.", metavar="DIR")],
) -> None:
    """Fine-tune a model, with LoRA unless --full is given. Run it again to resume."""
    print(run.finetune(model, data, output, **training.given(), **placing.given(), progress=ProgressLines()).path)


class ProgressLines:
    """A line every few seconds, with the means since the last, and one for every held-out loss."""

    def __init__(self) -> None:
        self._steps: list[run.TrainingStep] = []
        self._shown_at = -math.inf

    def __call__(self, step: run.TrainingStep) -> None:
        steps = self._steps = [*self._steps, step]
        due = time.monotonic() - self._shown_at > _SECONDS_BETWEEN_LINES
        if due or step.held_out_loss is not None or step.step == step.steps:
            loss = sum(each.loss for each in steps) / len(steps)
            speed = len(steps) / sum(1 / each.tokens_per_second for each in steps)
            held_out = "" if step.held_out_loss is None else f", held-out loss {step.held_out_loss:.4f}"
            logger.info("Step %d of %d: loss %.4f%s, %.0f tokens/s", step.step, step.steps, loss, held_out, speed)
            self._steps, self._shown_at = [], time.monotonic()
