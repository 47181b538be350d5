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

from convert import CheckpointError
from convert.padding import pad_checkpoint
from convert.restate import restate_llama
from minimax_jax.cli.conversion import convert_with_progress
from minimax_jax.cli.generation import check_prompt, converse, show_reply
from minimax_jax.cli.options import EngineFlags, HostFlags, SamplingFlags, expand_flags
from minimax_jax.errors import InputError
from minimax_jax.params import SamplingParams
from minimax_jax.tokenizer import Tokenizer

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
    if offline and engine.revision is not None:
        raise InputError("--revision is for the model on the Hub, which --offline does not use. Leave one of them out.")
    messages = [{"role": "user", "content": prompt}]
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="minimax-jax-")))
        padded, converted = (output or scratch) / "hf", (output or scratch) / "orbax"
        for path in (padded, converted):
            if os.path.lexists(path):
                raise InputError(f"{path} already exists. Run it with `minimax-jax chat`, or choose another --output.")
        with tempfile.TemporaryDirectory(dir=scratch) as unpadded:
            source = None if offline else _restate(Path(unpadded, "hf"), engine.revision)
            pad_checkpoint(source or _small_hybrid(), padded)
        model = str(convert_with_progress(padded, converted))
        llm = dataclasses.replace(engine, revision=None).start(model, messages, sampling, HostFlags())

    logger.info("The first reply waits for the compiler, and later runs reuse its work.\n\n> %s", prompt)
    params = sampling.over(SamplingParams(temperature=0))
    messages.append(show_reply(llm, messages, params))
    if sys.stdin.isatty():
        converse(llm, params, messages)


def _restate(destination: Path, revision: str | None) -> Path | None:
    """SmolLM2 as an M2 checkpoint, or None if the Hub does not give a sound copy of it."""
    logger.info(
        "No released MiniMax model is small, so this demo runs %s (270 MB), restated exactly as a MiniMax-M2 "
        "checkpoint with three experts and M2's head shape. The code is what runs M2; the answers are SmolLM2's.",
        SOURCE,
    )
    try:
        tokenizer = Tokenizer.find(restate_llama(SOURCE, destination, revision=revision))
        if tokenizer is None or not tokenizer.pretrained.chat_template:
            raise CheckpointError("It came with no tokenizer, or no chat template.")
    except CheckpointError as error:
        logger.warning("%s could not be fetched, so the demo goes on as with --offline. %s", SOURCE, error)
        return None
    return destination


def _small_hybrid() -> Path:
    logger.info(
        "This is the package's own hybrid, with M1's layers and head shape and a million trained weights. It knows "
        "only a dozen capitals, sums of two digits, and one kind of story. "
        'It also has recall: say "A7 K3" and then "Which seat in K?"'
    )
    return SMALL_HYBRID
