"""The `verify` command."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from minimax_jax.cli.options import EngineFlags, Model, expand_flags
from minimax_jax.config.engine import Limits, LoadOptions
from minimax_jax.errors import check_choice
from minimax_jax.runtime import enable_compilation_cache
from minimax_jax.verify.metrics import percent
from minimax_jax.verify.plot import check_destination, save_plot
from minimax_jax.verify.report import Report
from minimax_jax.verify.run import run_checks
from minimax_jax.verify.text import DEFAULT_TOKENS, read_text

_VERDICTS = {"pass": Text("pass", "green"), "fail": Text("FAIL", "bold red"), "skip": Text("skip", "dim")}


def _option(text: str, *names: str, default: str | bool = False, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, show_default=default, metavar=metavar)


@expand_flags
def verify(
    model: Model,
    engine: EngineFlags,
    tokens: Annotated[int | None, _option("Tokens to run.", default=f"{DEFAULT_TOKENS}; 4096 for M3")] = None,
    text: Annotated[Path | None, _option("A UTF-8 file to run.", default="generated", metavar="FILE")] = None,
    layers: Annotated[int | None, _option("Read only the first layers of a large model.", default="all")] = None,
    against: Annotated[str | None, _option("Also compare with this. Needs torch.", metavar="transformers")] = None,
    as_json: Annotated[bool, _option("Print the report as JSON.", "--json")] = False,
    plot: Annotated[Path | None, _option("Draw the errors. Needs matplotlib.", metavar="FILE.png")] = None,
) -> None:
    """Check that a model and its settings are numerically sound, against a float32 run of the same weights."""
    if against is not None:
        check_choice("--against", against, ["transformers"])
    if plot is not None:
        check_destination(plot)
    words = None if text is None else read_text(text)
    enable_compilation_cache()

    report = run_checks(
        model,
        LoadOptions.among(engine),
        Limits.among(engine),
        tokens=tokens,
        text=words,
        layers=layers,
        against_transformers=bool(against),
    )
    if as_json:
        print(report.to_json())
    else:
        _show(report)
    if plot is not None:
        save_plot(report, plot)
    if report.failures:
        print(f"Failed: {', '.join(report.failures)}", file=sys.stderr)
        raise typer.Exit(1)


def _show(report: Report) -> None:
    headers = ["Positions", "Prefill error", "KL", "Top-1", "Decode error", "KL", "Top-1"]
    windows = Table(*(Column(header, justify="right") for header in headers), box=None, pad_edge=False)
    for phases in zip(*(errors.windows for errors in report.errors.values()), strict=True):
        figures = [cell for each in phases for cell in (percent(each.error), f"{each.kl:.2g}", percent(each.top1))]
        windows.add_row(f"{phases[0].first}-{phases[0].last}", *figures)

    checks = Table("Check", "", "Finding", box=None, pad_edge=False)
    for check in report.checks:
        checks.add_row(check.name, _VERDICTS[check.verdict], Text(check.finding))

    # In a log, a row that stays on one line can be searched for.
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 240)
    for part in (Text(report.heading), "", windows, "", checks):
        console.print(part)
