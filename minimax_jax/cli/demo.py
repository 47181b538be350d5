"""The `demo` command."""

import contextlib
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from convert.errors import HubUnreachable
from convert.restate import restate_llama
from convert.staging import staged
from minimax_jax.cli.conversion import convert_with_progress
from minimax_jax.cli.generation import check_prompt, converse, show_reply
from minimax_jax.cli.options import EngineFlags, HostFlags, SamplingFlags, expand_flags
from minimax_jax.errors import InputError
from minimax_jax.params import SamplingParams

logger = logging.getLogger(__name__)

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_HYBRID = Path(__file__).parents[1] / "small_hybrid"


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
    messages = [{"role": "user", "content": prompt}]
    with contextlib.ExitStack() as cleanup:
        folder = output or Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="minimax-jax-")))
        restated, converted = folder / "hf", folder / "orbax"
        for path in (restated, converted):
            if os.path.lexists(path):
                raise InputError(f"{path} already exists. Run it with `minimax-jax chat`, or choose another --output.")
        (_copy_small_hybrid if offline else _restate_or_copy)(restated)
        llm = engine.start(str(convert_with_progress(restated, converted)), messages, sampling, HostFlags())

    logger.info("The first reply waits for the compiler, and later runs reuse its work.\n\n> %s", prompt)
    params = sampling.over(SamplingParams(temperature=0))
    messages.append(show_reply(llm, messages, params))
    if sys.stdin.isatty():
        converse(llm, params, messages)


def _restate_or_copy(destination: Path) -> None:
    logger.info(
        "No released MiniMax model is small, so this demo runs %s (270 MB), restated exactly as a MiniMax-M2 "
        "checkpoint with three experts. The code is what runs M2; the answers are SmolLM2's.",
        SOURCE,
    )
    try:
        restate_llama(SOURCE, destination)
    except HubUnreachable as error:
        logger.warning(
            "The Hugging Face Hub cannot be reached (%s), so the demo goes on as with --offline.", error.__cause__
        )
        _copy_small_hybrid(destination)


def _copy_small_hybrid(destination: Path) -> None:
    logger.info(
        "This is the package's own hybrid, with M1's layers and a million weights. It knows only a dozen capitals, "
        'sums of two digits, and one kind of story. It also has recall: say "A7 K3" and then "Which seat in K?"'
    )
    with staged(destination.absolute()) as folder:
        # An installed package may be read-only, and the copy must not be.
        folder.mkdir()
        for file in SMALL_HYBRID.iterdir():
            shutil.copyfile(file, folder / file.name)
