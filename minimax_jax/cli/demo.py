"""The `demo` command."""

import contextlib
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from convert.restate import restate_llama
from minimax_jax.cli.conversion import convert_with_progress
from minimax_jax.cli.generation import check_prompt, converse, show_reply
from minimax_jax.cli.options import EngineFlags, HostFlags, SamplingFlags, expand_flags
from minimax_jax.errors import InputError
from minimax_jax.params import SamplingParams

logger = logging.getLogger(__name__)

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@expand_flags
def demo(
    engine: EngineFlags,
    sampling: SamplingFlags,
    prompt: Annotated[str, typer.Option(help="The first question.")] = "What is the capital of France?",
    output: Annotated[
        Path | None, typer.Option(help="Keep the checkpoints, as DIR/hf and DIR/orbax.", metavar="DIR")
    ] = None,
) -> None:
    """Restate a small real model as an M2 checkpoint, convert it, and chat with it (greedily, by default)."""
    check_prompt(prompt)
    messages = [{"role": "user", "content": prompt}]
    with contextlib.ExitStack() as cleanup:
        folder = output or Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="minimax-jax-")))
        restated, converted = folder / "hf", folder / "orbax"
        for path in (restated, converted):
            if os.path.lexists(path):
                raise InputError(f"{path} already exists. Run it with `minimax-jax chat`, or choose another --output.")
        logger.info(
            "No released MiniMax model is small, so this demo runs %s (270 MB), restated exactly as a MiniMax-M2 "
            "checkpoint with three experts. The code is what runs M2; the answers are SmolLM2's.",
            SOURCE,
        )
        restate_llama(SOURCE, restated)
        llm = engine.start(str(convert_with_progress(restated, converted)), messages, sampling, HostFlags())

    logger.info("The first reply waits for the compiler, and later runs reuse its work.\n\n> %s", prompt)
    params = sampling.over(SamplingParams(temperature=0))
    messages.append(show_reply(llm, messages, params))
    if sys.stdin.isatty():
        converse(llm, params, messages)
