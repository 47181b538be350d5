"""The `finetune` command."""

import logging
import math
import time
from pathlib import Path
from typing import Annotated

import typer

from minimax_jax.cli.options import Flags, Given, Model, expand_flags
from minimax_jax.config.engine import HostOptions, LoadOptions
from minimax_jax.config.training import TrainingOptions
from minimax_jax.training import run

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 2


@expand_flags
def finetune(
    model: Model,
    options: Annotated[Given, Flags(TrainingOptions, LoadOptions, HostOptions, without=run.FOR_INFERENCE)],
    data: Annotated[Path, typer.Option(help="Texts or conversations, as JSON Lines, JSON or Parquet.", metavar="FILE")],
    output: Annotated[str, typer.Option(help="The folder to create.", metavar="DIR")],
) -> None:
    """Fine-tune a model, with LoRA unless --full is given. Run it again to resume."""
    print(run.finetune(model, data, output, **options, progress=ProgressLines()).path)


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
