"""A fine-tuning run, from its files to a model."""

import dataclasses
import hashlib
import itertools
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jax.typing import DTypeLike

from convert.staging import check_destination, resolve_destination, writing_to
from convert.tuning import save_tuned
from minimax_jax.engine.sizing import Limits
from minimax_jax.errors import InputError, check_integer
from minimax_jax.loading import LoadOptions
from minimax_jax.runtime import enable_compilation_cache, request_memory_pool
from minimax_jax.training.batches import LEAST_TO_HOLD_OUT, Packer, hold_out, shuffled
from minimax_jax.training.examples import Example, Reader
from minimax_jax.training.settings import Recipe
from minimax_jax.training.subject import Subject
from minimax_jax.training.workspace import Workspace, workspace
from pallas_kernels.dispatch import Kernels

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class TrainingStep:
    step: int
    """From 1."""
    steps: int
    loss: float
    """The mean cross-entropy of this step's batches, before it learned from them."""
    gradient_norm: float
    """Before clipping."""
    tokens_per_second: float
    """Without padding. The first step of a process includes compiling."""
    held_out_loss: float | None
    """After this step, if it was measured then."""


@dataclass(frozen=True, kw_only=True)
class FinetuneResult:
    path: Path
    losses: list[float]
    """Of every step, those before an interruption included."""
    held_out_losses: dict[int, float]
    """By the step after which each was measured. Step 0 is the model as it came."""


def finetune(
    model: PathLike,
    data: PathLike,
    output: PathLike,
    *,
    steps: int = 100,
    learning_rate: float | None = None,
    lora_rank: int | None = None,
    full: bool = False,
    batch_tokens: int | None = None,
    accumulation: int = 1,
    warmup_steps: int | None = None,
    weight_decay: float = 0.01,
    max_grad_norm: float = 1.0,
    load_balancing: float | None = None,
    held_out: float | None = None,
    eval_data: PathLike | None = None,
    save_every: int | None = None,
    seed: int = 0,
    revision: str | None = None,
    dtype: DTypeLike = "auto",
    tensor_parallel_size: int | None = None,
    expert_parallel_size: int | None = None,
    kernels: Kernels = "auto",
    progress: Callable[[TrainingStep], object] | None = None,
) -> FinetuneResult:
    """Fine-tune a model on a JSON Lines file. After an interruption, the same call resumes.

    Args:
        model: An Orbax folder, a Hugging Face folder, a Hub id or an earlier run's output.
        data: Each line has "text", or "messages" of which the assistant's are learned.
        output: The folder to create, which then loads as any other model does.
        steps: The number of updates.
        learning_rate: Its peak. By default 1e-3 for LoRA, and 2e-5 with `full`.
        lora_rank: By default 16, or that of the adapter that `model` has.
        full: Train the weights themselves, in place of an adapter. Quantised ones become bfloat16.
        batch_tokens: Examples are packed into batches of this many tokens. By default 1,024, or as the data needs.
        accumulation: The batches in one step.
        warmup_steps: By default a tenth of the steps.
        weight_decay: AdamW's.
        max_grad_norm: Gradients are clipped to this.
        load_balancing: The weight of that loss, which comes only with `full`. By default 0.001.
        held_out: The share of lines to measure on and not train on. By default 5%, if there are 20 or more.
        eval_data: A file to measure on, in place of those.
        save_every: The steps between checkpoints and held-out losses. By default a fifth of all.
        seed: Decides the order of the data, the lines held out and a new adapter's values.
        revision: For a Hub id: a branch, a tag or a commit.
        dtype: That of the products. This and the next three are as for `LLM`.
        progress: Called after each step.
    """
    given = locals()
    recipe = Recipe(**{field.name: given[field.name] for field in dataclasses.fields(Recipe)})
    options = LoadOptions(
        **{field.name: given[field.name] for field in dataclasses.fields(LoadOptions) if field.name in given}
    )
    if save_every is not None:
        check_integer("save_every", save_every, least=1)
    if eval_data is not None and held_out is not None:
        raise InputError("eval_data takes the place of held_out. Give one of the two.")
    files = [Path(os.path.expanduser(each)) for each in (data, eval_data) if each is not None]
    # Said now, since opening the model may mean a long download.
    if missing := [file for file in files if not file.exists()]:
        raise InputError(f"There is no file {missing[0]}. Give a JSON Lines file.")
    output = resolve_destination(output)
    with writing_to(output):
        check_destination(output)
    pool_fraction = request_memory_pool(Limits.gpu_memory_utilization)
    enable_compilation_cache()

    subject = Subject(model, recipe, options)
    training, measuring = _read(subject, files, recipe)
    digest = hashlib.sha256(b"|".join(part.tobytes() for example in training + measuring for part in example))
    run = {"model": subject.fingerprint, "data": digest.hexdigest(), "dtype": subject.dtype, **vars(recipe)}
    with workspace(output, run) as work:
        subject.check_room(output, pool_fraction, resuming=bool(work.step))
        report, every = progress or (lambda step: None), save_every or math.ceil(steps / 5)
        return _train(subject, recipe, training, measuring, work, output, every, report)


def _read(subject: Subject, files: list[Path], recipe: Recipe) -> tuple[list[Example], list[Example]]:
    config = subject.checkpoint.config
    bounds = {"the model's context": config.max_positions, "batch_tokens": recipe.batch_tokens}
    limits = {name: most for name, most in bounds.items() if most}
    lines, *apart = map(Reader(subject.tokenizer, subject.stop_token_ids, config.vocab_size, limits).read, files)
    training, measuring = hold_out(lines, 0 if apart else recipe.held_out, recipe.seed)
    if not training:
        raise InputError(f"held_out={recipe.held_out} leaves none of the {len(lines)} line(s) to train on. Lower it.")
    if not (measuring or apart or recipe.held_out is not None):
        logger.info("With under %d lines none is held out, so there will be no held-out loss.", LEAST_TO_HOLD_OUT)
    return training, measuring + [example for other in apart for line in other for example in line]


def _train(
    subject: Subject,
    recipe: Recipe,
    training: list[Example],
    measuring: list[Example],
    work: Workspace,
    output: Path,
    save_every: int,
    report: Callable[[TrainingStep], object],
) -> FinetuneResult:
    from minimax_jax.training.step import Trainer  # Late, so that other commands do not wait for optax.

    packer, done = Packer.fitting(training, measuring, recipe.batch_tokens), work.step
    logger.info(
        "Training %s weights on %s tokens. Examples: %d, and %d held out. Steps: %d, of %d x %d tokens",
        *(f"{count:,}" for count in (subject.trained_count, sum(len(example.tokens) for example in training))),
        *(len(training), len(measuring), recipe.steps, recipe.accumulation, packer.tokens),
    )
    trainer, held_out = Trainer(subject.load(), recipe), packer.pack(packer.group(measuring)) if measuring else None
    result = FinetuneResult(path=output, losses=[], held_out_losses={})
    if done:
        logger.info("Resuming after step %d, from %s", done, work.folder)
        trainer.state, history = work.load(trainer.state)
        result.losses.extend(history["losses"])
        result.held_out_losses.update(history["held_out_losses"])
    elif held_out:
        result.held_out_losses[0] = trainer.measure(held_out)
        logger.info("The held-out loss is %.4f before training", result.held_out_losses[0])

    groups = itertools.islice(packer.group(shuffled(training, recipe.seed)), done * recipe.accumulation, None)
    for step in range(done + 1, recipe.steps + 1):
        began, batches = time.perf_counter(), packer.pack(itertools.islice(groups, recipe.accumulation))
        loss, norm = trainer.step(batches)
        speed = int(batches.lengths.sum()) / (time.perf_counter() - began)
        if not math.isfinite(loss + norm):
            raise FloatingPointError(f"The loss or its gradient is not finite at step {step}. Lower the learning rate.")
        result.losses.append(loss)
        if held_out and (step % save_every == 0 or step == recipe.steps):
            result.held_out_losses[step] = trainer.measure(held_out)
        if step % save_every == 0 and step < recipe.steps:
            pairs = list(result.held_out_losses.items())
            work.save(step, trainer.state, {"losses": result.losses, "held_out_losses": pairs})
        figures = {"loss": loss, "gradient_norm": norm, "tokens_per_second": speed}
        report(TrainingStep(step=step, steps=recipe.steps, held_out_loss=result.held_out_losses.get(step), **figures))
    save_tuned(subject.checkpoint, trainer.state.weights, output)
    return result
