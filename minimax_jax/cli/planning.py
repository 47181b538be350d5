"""The `plan` command."""

import dataclasses
import json
import logging
from typing import Annotated

import typer

from convert.metadata import open_metadata
from minimax_jax.cli.options import Flags, Given, expand_flags
from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.config.speculation import SpeculationOptions
from minimax_jax.engine.sizing import warn_if_snapshots_gave_way
from minimax_jax.loading.kernels import for_device
from minimax_jax.loading.speculation import prepare_speculation
from minimax_jax.planning.compiling import check_can_compile, compile_step, steps_of
from minimax_jax.planning.deployment import Deployment
from minimax_jax.planning.gpus import GPUS
from minimax_jax.planning.plan import make_plan
from minimax_jax.planning.report import describe_plan, describe_step

logger = logging.getLogger(__name__)

PlanFlags = Annotated[
    Given,
    Flags(
        LoadOptions,
        Limits,
        SpeculationOptions,
        without=["load_format"],
        shown={"tensor_parallel_size": "the fewest that fit"},
    ),
]


@expand_flags
def plan(
    model: Annotated[str, typer.Argument(help="A model's folder, its Hub id or its config.json.", show_default=False)],
    engine: PlanFlags,
    gpu: Annotated[str, typer.Option(help=f"One of {', '.join(GPUS)}.")] = "h100",
    quantize: Annotated[str | None, typer.Option(help="fp8 or int4 plans for what convert makes with that.")] = None,
    compile_: Annotated[bool, typer.Option("--compile", help="Compile the real steps too. It needs no GPU.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say what fits on which GPUs, from the config alone."""
    options, limits = LoadOptions.among(engine), Limits.among(engine)
    metadata = open_metadata(model, options.revision)
    speculative = SpeculationOptions.among(engine).parse()
    deployment = Deployment(
        config=metadata.config,
        tensors=metadata.tensors,
        gpu_name=gpu,
        quantize=quantize,
        options=options,
        limits=limits,
        speculation=prepare_speculation(speculative, model, options.revision, metadata.config, needs_weights=False),
    )
    if compile_:
        check_can_compile(deployment)
    if options.kernels == "pallas":
        for_device(options, deployment.gpu.device_kind)
    if options.tensor_parallel_size is None:
        deployment = deployment.on_fewest()
    if deployment.capacity:
        warn_if_snapshots_gave_way(limits, deployment.capacity)
    result, compiled = make_plan(deployment), []
    if not as_json:
        print(*describe_plan(result), sep="\n", flush=True)
    if compile_ and not result.fits:
        logger.warning("Nothing was compiled, because the model does not fit.")
    for step in steps_of(deployment) if compile_ and result.fits else ():
        logger.info("Compiling the %s step, which can take a minute or two", step)
        compiled.append(compile_step(deployment, step))
        if not as_json:
            print(*describe_step(compiled[-1], result), sep="\n", flush=True)
    if as_json:
        print(json.dumps(dataclasses.asdict(result) | {"compiled": list(map(dataclasses.asdict, compiled))}, indent=2))
