"""The `convert` command."""

from pathlib import Path
from typing import Annotated

import typer
from rich import progress
from rich.console import Console

from convert import convert_checkpoint


def convert(
    source: Annotated[str, typer.Argument(help="A Hugging Face folder or a Hub id.", show_default=False)],
    destination: Annotated[Path, typer.Argument(help="The folder to create.", show_default=False)],
) -> None:
    """Convert a Hugging Face checkpoint into a self-contained Orbax checkpoint."""
    print(convert_with_progress(source, destination))


def convert_with_progress(source: str | Path, destination: Path) -> Path:
    console = Console(stderr=True)
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress("Converting", *columns, console=console, disable=not console.is_terminal)
    task, logged = bar.add_task(""), -1

    def report(done: int, total: int) -> None:
        nonlocal logged
        if console.is_terminal:
            # Starting only now leaves the screen to the download's own bars, and to any error in the checks.
            bar.update(task, completed=done, total=total)
            bar.start()
        elif (tenths := 10 * done // total) > logged:
            logged = tenths
            console.print(f"Converting: {done / total:.0%} of {total / 1e6:,.1f} MB")

    try:
        return convert_checkpoint(source, destination, progress=report)
    finally:
        if bar.live.is_started:
            bar.stop()
