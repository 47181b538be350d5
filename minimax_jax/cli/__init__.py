"""The `minimax-jax` command. Results go to stdout, and progress and errors to stderr."""

import importlib.metadata
import logging
import signal
import sys
from typing import Annotated

import typer

from convert import CheckpointError
from minimax_jax.cli.conversion import convert, export
from minimax_jax.cli.demo import demo
from minimax_jax.cli.generation import chat, generate
from minimax_jax.cli.help import GroupedCommand
from minimax_jax.cli.planning import plan
from minimax_jax.cli.serving import serve
from minimax_jax.cli.training import finetune
from minimax_jax.cli.verification import verify
from minimax_jax.errors import InputError

PACKAGES = ("convert", "minimax_jax", "pallas_kernels")

_AS_IN_VLLM = {"token_normalize_func": lambda name: name.replace("_", "-")}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings=_AS_IN_VLLM,
)
for command in (demo, convert, generate, chat, serve, plan, verify, finetune, export):
    app.command(cls=GroupedCommand, short_help=command.__doc__)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("minimax-jax"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Convert, run and fine-tune the MiniMax language models with JAX."""


def main() -> None:
    handler = logging.StreamHandler()
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
    # Unwinding, where the default would just stop, lets each command close its files and tell other processes.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="minimax-jax")
    except (CheckpointError, InputError, FloatingPointError, OSError) as error:
        sys.exit(f"error: {error}")
