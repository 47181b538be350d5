"""The `minimax-jax` command. Results go to stdout, and progress and errors to stderr."""

import importlib.metadata
import logging
import signal
import sys
from typing import Annotated

import typer

from convert import CheckpointError
from minimax_jax.cli.help import GroupedCommand
from minimax_jax.errors import InputError

PACKAGES = ("convert", "minimax_jax", "pallas_kernels")

_AS_IN_VLLM = {"token_normalize_func": lambda name: name.replace("_", "-")}

_MODULES = {
    "demo": "demo",
    "convert": "conversion",
    "generate": "generation",
    "chat": "generation",
    "serve": "serving",
    "plan": "planning",
    "verify": "verification",
    "finetune": "training",
    "export": "conversion",
}
"""The one in this folder that has each command."""


def make_app(asked: str | None = None) -> typer.Typer:
    """With only the command that is asked for, if there is such a one, so that no other's modules are imported."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings=_AS_IN_VLLM,
    )
    app.callback()(_root)
    for name in [asked] if asked in _MODULES else _MODULES:
        command = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        app.command(cls=GroupedCommand, short_help=command.__doc__)(command)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("minimax-jax"))
        raise typer.Exit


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
        make_app(*sys.argv[1:2])(prog_name="minimax-jax")
    except (CheckpointError, InputError, FloatingPointError, OSError) as error:
        sys.exit(f"error: {error}")
