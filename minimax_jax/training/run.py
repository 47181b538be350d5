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
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import numpy as np

from convert.checkpoint import Checkpoint
from convert.io.files import StrPath
from convert.io.space import require_space
from convert.io.staging import check_destination, resolve_destination, writing_to
from convert.tuning import identify, save_tuned
from minimax_jax.config.declaring import takes
from minimax_jax.config.engine import HostOptions, Limits, LoadOptions
from minimax_jax.config.training import TrainingOptions
from minimax_jax.distributed import Hosts, join
from minimax_jax.errors import InputError
from minimax_jax.loading.prepare import PreparedModel, prepare
from minimax_jax.loading.weights import stop_tokens
from minimax_jax.model.meshes import own_mesh
from minimax_jax.model.sharding import sharding
from minimax_jax.model.weights import named_weights
from minimax_jax.runtime import enable_compilation_cache, request_memory_pool
from minimax_jax.training.batches import LEAST_TO_HOLD_OUT, Packer, hold_out, shuffled
from minimax_jax.training.examples import Example, Reader
from minimax_jax.training.trainable import count_trained, kept_bytes, made_trainable, spare_memory
from minimax_jax.training.workspace import Workspace, workspace

if TYPE_CHECKING:
    from minimax_jax.training.step import Trainer

logger = logging.getLogger(__name__)

FOR_INFERENCE = ("fp8_activations", "load_format", "language_model_only")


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


@takes(TrainingOptions, LoadOptions, HostOptions, without=FOR_INFERENCE)
@own_mesh()
def finetune(
    model: StrPath,
    data: StrPath,
    output: StrPath,
    *,
    progress: Callable[[TrainingStep], object] | None = None,
    **options: Any,
) -> FinetuneResult:
    """Fine-tune a model on a JSON Lines, JSON or Parquet file. After an interruption, the same call resumes.

    Each record has "text", or a conversation of which the assistant's turns are learned. `output` is the folder to
    create, which then loads as any other model does. `progress` is called after each step.
    """
    recipe, loading = TrainingOptions.among(options), LoadOptions.among(options)
    files = [Path(os.path.expanduser(each)) for each in (data, recipe.eval_data) if each is not None]
    if missing := [file for file in files if not file.exists()]:
        raise InputError(f"There is no file {missing[0]}. Give a JSON Lines, JSON or Parquet file.")
    output = resolve_destination(output)
    with writing_to(output):
        check_destination(output)
    pool_fraction = request_memory_pool(Limits.gpu_memory_utilization)
    enable_compilation_cache()

    hosts, result = join(HostOptions.among(options)), FinetuneResult(path=output, losses=[], held_out_losses={})
    with hosts.together():
        _run(model, files, loading, pool_fraction, _Job(recipe, hosts, progress or (lambda step: None), result))
    if not hosts.leads:
        hosts.follow(lambda *_: None)
    return result


class _Job(NamedTuple):
    recipe: TrainingOptions
    hosts: Hosts
    report: Callable[[TrainingStep], object]
    result: FinetuneResult
    """It gains the losses as they come."""


def _run(model: StrPath, files: list[Path], loading: LoadOptions, pool_fraction: float, job: _Job) -> None:
    recipe, hosts, output = job.recipe, job.hosts, job.result.path
    prepared = prepare(model, loading, hosts=hosts)
    base = cast(Checkpoint, prepared.source)
    prepared = dataclasses.replace(prepared, source=made_trainable(base, model, recipe))
    training, measuring = _read(prepared, files, recipe)
    if not any(example.pixels for example in training + measuring):
        prepared = dataclasses.replace(prepared, options=dataclasses.replace(loading, language_model_only=True))
    described = prepared.describe()
    count, spare = count_trained(described, recipe.full), spare_memory(described, recipe.full, pool_fraction)

    base.download()
    examples = (each.tokens.tobytes() + b"|" + each.learned.tobytes() + each.pixels for each in training + measuring)
    digest = hashlib.sha256(b"|".join(examples))
    identity = identify(cast(Checkpoint, prepared.source))
    weights = hashlib.sha256(repr(sorted(identity.items())).encode())
    run: dict[str, Any] = {"model": weights.hexdigest(), "data": digest.hexdigest(), "dtype": described.dtype.name}
    run |= {"data_parallel_size": loading.data_parallel_size}
    # The data's digest covers the first of these, and the second does not change the result.
    run |= {name: value for name, value in vars(recipe).items() if name not in ("eval_data", "save_every")}
    hosts.agree(described.mesh, run | vars(loading) | {"save_every": recipe.save_every})
    packer = Packer.fitting(training, measuring, recipe.batch_tokens)
    recompute = any(hosts.gather(kept_bytes(described, packer.tokens) > spare // 2))
    with workspace(output, run, hosts) as work:
        # An old checkpoint stays until the new one is whole. The result is smaller than either.
        require_space({"the run": (output, (1 if work.step else 2) * 12 * count)})
        logger.info(
            "Training %s weights on %s tokens. Examples: %d, and %d held out. Steps: %d, of %d x %d tokens%s",
            *(f"{each:,}" for each in (count, sum(len(example.tokens) for example in training))),
            *(len(training), len(measuring), recipe.steps, recipe.accumulation * loading.data_parallel_size),
            *(packer.tokens, ", recomputing each layer to save memory" * recompute),
        )
        from minimax_jax.training.step import Trainer  # Late, so that other commands do not wait for optax.

        _train(trainer := Trainer(prepared.load(), recipe, recompute), packer, training, measuring, work, job)
        trained = _collected(trainer.state.weights, source := cast(Checkpoint, prepared.source), hosts)
        del trainer
        if hosts.leads:
            dtypes = {name: variable.dtype for name, variable in named_weights(described).items()}
            save_tuned(source, identity, trained, dtypes, output)


def _collected(weights: dict[str, Any], source: Checkpoint, hosts: Hosts) -> dict[str, Any]:
    """Where process 0 can read them, and without any experts that only evened out the devices' shares."""
    found = {}
    for name, weight in weights.items():
        if not weight.is_fully_addressable:
            weight = np.asarray(jax.device_put(weight, sharding(weight.sharding.mesh)))
        if hosts.leads:
            found[name] = weight if len(weight) == (rows := source.tensors[name].shape[0]) else weight[:rows]
    return found


def _read(prepared: PreparedModel, files: list[Path], recipe: TrainingOptions) -> tuple[list[Example], list[Example]]:
    if (tokenizer := prepared.tokenizer) is None:
        raise InputError("Fine-tuning needs a tokenizer, and this checkpoint has none. Add its tokenizer.json.")
    config, stops = prepared.source.config, stop_tokens(prepared.source, tokenizer)
    bounds = {"the model's context": config.max_positions, "batch_tokens": recipe.batch_tokens}
    limits = {name: most for name, most in bounds.items() if most}
    lines, *apart = map(Reader(tokenizer, stops, config, limits).read, files)
    training, measuring = hold_out(lines, 0 if apart else recipe.held_out, recipe.seed)
    if not training:
        raise InputError(f"held_out={recipe.held_out} leaves none of the {len(lines)} line(s) to train on. Lower it.")
    if not (measuring or apart or recipe.held_out is not None):
        logger.info("With under %d lines none is held out, so there will be no held-out loss.", LEAST_TO_HOLD_OUT)
    return training, measuring + [example for other in apart for line in other for example in line]


def _train(
    trainer: "Trainer", packer: Packer, training: list[Example], measuring: list[Example], work: Workspace, job: _Job
) -> None:
    (recipe, _, report, result), done, groups = job, work.step, trainer.groups
    save_every, batches_a_step = recipe.save_every or math.ceil(recipe.steps / 5), recipe.accumulation * groups

    def held_out_loss() -> float:
        held = list(packer.group(measuring))
        return trainer.measure(trainer.pack(packer, held[at : at + groups]) for at in range(0, len(held), groups))

    if done:
        logger.info("Resuming after step %d, from %s", done, work.folder)
        trainer.state, history = work.load(trainer.state)
        result.losses.extend(history["losses"])
        result.held_out_losses.update(history["held_out_losses"])
    elif measuring:
        result.held_out_losses[0] = held_out_loss()
        logger.info("The held-out loss is %.4f before training", result.held_out_losses[0])

    upcoming = itertools.islice(packer.group(shuffled(training, recipe.seed)), done * batches_a_step, None)
    for step in range(done + 1, recipe.steps + 1):
        began, batches = time.perf_counter(), trainer.pack(packer, list(itertools.islice(upcoming, batches_a_step)))
        loss, norm = trainer.step(batches)
        speed = int(batches.lengths.sum()) / (time.perf_counter() - began)
        if not math.isfinite(loss + norm):
            raise FloatingPointError(f"The loss or its gradient is not finite at step {step}. Lower the learning rate.")
        result.losses.append(loss)
        if measuring and (step % save_every == 0 or step == recipe.steps):
            result.held_out_losses[step] = held_out_loss()
        if step % save_every == 0 and step < recipe.steps:
            pairs = list(result.held_out_losses.items())
            work.save(step, trainer.state, {"losses": result.losses, "held_out_losses": pairs})
        figures = {"loss": loss, "gradient_norm": norm, "tokens_per_second": speed}
        report(TrainingStep(step=step, steps=recipe.steps, held_out_loss=result.held_out_losses.get(step), **figures))
