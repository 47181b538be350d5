"""The `demo` command."""

import contextlib
import dataclasses
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from minimax_jax.cli.conversion import convert_with_progress
from minimax_jax.cli.generation import check_prompt, converse, show_reply, start
from minimax_jax.cli.options import EngineFlags, SamplingFlags, expand_flags
from minimax_jax.config.sampling import SamplingParams
from minimax_jax.demo import write_model
from minimax_jax.errors import InputError

logger = logging.getLogger(__name__)


@expand_flags
def demo(
    engine: EngineFlags,
    sampling: SamplingFlags,
    prompt: Annotated[str, typer.Option(help="The first question.")] = "What is the capital of France?",
    output: Annotated[
        Path | None, typer.Option(help="Keep the checkpoints, as DIR/hf and DIR/orbax.", metavar="DIR")
    ] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Run the package's own small hybrid.")] = False,
) -> None:
    """Restate a small real model as an M2 checkpoint, convert it, and chat with it (greedily, by default)."""
    check_prompt(prompt)
    revision = engine.pop("revision", None)
    if offline and revision is not None:
        raise InputError("--revision is for the model on the Hub, which --offline does not use. Leave one of them out.")
    messages = [{"role": "user", "content": prompt}]
    with contextlib.ExitStack() as cleanup:
        folder = output or Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="minimax-jax-")))
        padded, converted = folder / "hf", folder / "orbax"
        for path in (padded, converted):
            if os.path.lexists(path):
                raise InputError(f"{path} already exists. Run it with `minimax-jax chat`, or choose another --output.")
        write_model(padded, offline=offline, revision=revision)
        llm = start(str(convert_with_progress(padded, converted)), engine, messages, sampling)

    logger.info("The first reply waits for the compiler, and later runs reuse its work.\n\n> %s", prompt)
    params = dataclasses.replace(SamplingParams(temperature=0), **sampling)
    messages.append(show_reply(llm, messages, params))
    if sys.stdin.isatty():
        converse(llm, params, messages)
