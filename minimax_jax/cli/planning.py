"""The `plan` command."""

import dataclasses
import json
import logging
import shlex
from typing import Annotated, Any

import typer

from convert.metadata import open_metadata
from minimax_jax.cli.options import Flags, Given, expand_flags
from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.config.speculation import SpeculationOptions
from minimax_jax.engine.sizing import warn_if_snapshots_gave_way
from minimax_jax.errors import InputError
from minimax_jax.loading.kernels import for_device
from minimax_jax.loading.speculation import prepare_speculation
from minimax_jax.planning.compiling import check_can_compile, compile_step, steps_of
from minimax_jax.planning.deployment import MOST_GPUS, Deployment
from minimax_jax.planning.gpus import GPUS
from minimax_jax.planning.layouts import Layout, compare_layouts
from minimax_jax.planning.plan import make_plan
from minimax_jax.planning.report import describe_layouts, describe_plan, describe_step

_SIZES = ("data_parallel_size", "tensor_parallel_size")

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
    num_gpus: Annotated[int | None, typer.Option(min=1, max=MOST_GPUS, help="Plan the best layout on so many.")] = None,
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
    if num_gpus and (given := engine.keys() & _SIZES):
        raise InputError(f"--num-gpus chooses the layout, so leave --{given.pop().replace('_', '-')} out.")
    if options.tensor_parallel_size is None and not num_gpus:
        deployment = deployment.on_fewest()
    layouts = compare_layouts(deployment, num_gpus or deployment.model.mesh.size)
    if num_gpus and not layouts:
        raise InputError(f"The model does not split over {num_gpus} GPUs with these options.")
    if num_gpus:
        deployment = deployment.on(layouts[0].tensor_parallel_size, layouts[0].data_parallel_size)
    command = _serving(model, engine, quantize, layouts[0]) if layouts and layouts[0].batch else None
    if deployment.capacity:
        warn_if_snapshots_gave_way(limits, deployment.capacity)
    result, compiled = make_plan(deployment), []
    if not as_json:
        print(*describe_plan(result), *describe_layouts(layouts, command), sep="\n", flush=True)
    if compile_ and not result.fits:
        logger.warning("Nothing was compiled, because the model does not fit.")
    for step in steps_of(deployment) if compile_ and result.fits else ():
        logger.info("Compiling the %s step, which can take a minute or two", step)
        compiled.append(compile_step(deployment, step))
        if not as_json:
            print(*describe_step(compiled[-1], result), sep="\n", flush=True)
    if as_json:
        lists: dict[str, list[Any]] = {"layouts": layouts, "compiled": compiled}
        extra = {name: list(map(dataclasses.asdict, items)) for name, items in lists.items()}
        print(json.dumps(dataclasses.asdict(result) | extra | {"command": command}, indent=2))


def _serving(model: str, given: Given, quantize: str | None, layout: Layout) -> str:
    """The command for a layout, with the other options that were given."""
    steps, defaults = [], vars(LoadOptions()) | vars(Limits())
    if quantize:
        revision = ["--revision", given["revision"]] if "revision" in given else []
        steps.append(["convert", model, model := f"model-{quantize}", "--quantize", quantize, *revision])
    options = {name: value for name, value in given.items() if name not in _SIZES and value != defaults.get(name)}
    options |= {name: getattr(layout, name) for name in _SIZES}
    steps.append(["serve", model])
    for name, value in options.items():
        flag = name.replace("_", "-")
        if not (quantize and name == "revision"):
            steps[-1] += [f"--{'no-' * (not value)}{flag}"] if isinstance(value, bool) else [f"--{flag}", str(value)]
    return " && ".join(shlex.join(["minimax-jax", *step]) for step in steps)
