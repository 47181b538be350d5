"""The `convert` and `export` commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

import typer
from rich import progress
from rich.console import Console

from convert import ConversionPlan, check_checkpoint, convert_checkpoint, export_checkpoint, plan_conversion
from convert.io.space import format_size
from convert.io.workers import Progress
from convert.quantizing.weights import Quantize
from minimax_jax.cli.options import RevisionFlag, expand_flags
from minimax_jax.errors import InputError

_SECONDS_BETWEEN_LINES = 30


@expand_flags
def convert(
    hub: RevisionFlag,
    source: Annotated[str, typer.Argument(help="A Hugging Face folder or a Hub id.", show_default=False)],
    destination: Annotated[str | None, typer.Argument(help="The folder to create.", show_default=False)] = None,
    quantize: Annotated[
        Quantize | None, typer.Option(help="fp8 for projections and experts, or int4 for routed experts.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check names, shapes and disk space from the headers, and write nothing.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Given only a converted folder, check it against its checksums.")
    ] = False,
) -> None:
    """Convert a Hugging Face checkpoint into a self-contained Orbax checkpoint. Run it again to resume."""
    if check:
        if destination is not None or hub or quantize or dry_run:
            raise InputError("--check takes one converted folder and no other option: `convert --check DESTINATION`.")
        with _showing("Checking") as report:
            check_checkpoint(source, progress=report)
        print(f"{source} is intact.")
    elif destination is None:
        raise InputError("The destination is missing. Give the folder to create: `convert SOURCE DESTINATION`.")
    elif dry_run:
        print(_describe(plan_conversion(source, destination, quantize=quantize, **hub)))
    else:
        print(convert_with_progress(source, destination, quantize=quantize, **hub))


@expand_flags
def export(
    hub: RevisionFlag,
    source: Annotated[str, typer.Argument(help="A converted or fine-tuned model's folder.", show_default=False)],
    destination: Annotated[str, typer.Argument(help="The folder to create.", show_default=False)],
    peft: Annotated[bool, typer.Option("--peft", help="Write an adapter alone, as peft has it.")] = False,
) -> None:
    """Write a model in the released Hugging Face layout, with any adapter merged."""
    with _showing("Exporting") as report:
        path = export_checkpoint(source, destination, progress=report, peft=peft, **hub)
    print(path)


def convert_with_progress(source: str | Path, destination: str | Path, **options: Any) -> Path:
    with _showing("Converting") as report:
        return convert_checkpoint(source, destination, progress=report, **options)


def _describe(plan: ConversionPlan) -> str:
    lines = [f"The source's {plan.source_tensors:,} tensors have the names, shapes and dtypes that its config implies."]
    if plan.download_bytes:
        lines.append(f"{format_size(plan.download_bytes)} would be downloaded.")
    lines.append(f"{plan.destination} would hold {format_size(plan.total_bytes)} in {plan.arrays:,} arrays.")
    if plan.finished_bytes:
        lines.append(f"An earlier run finished {format_size(plan.finished_bytes)} of that, which would be kept.")
    lines.append(f"It needs {format_size(plan.needed_bytes)} of disk, and {format_size(plan.free_bytes)} is free.")
    return "\n".join(lines)


@contextmanager
def _showing(activity: str) -> Iterator[Progress]:
    """Shows bytes, rate and time left on stderr: as a bar on a terminal, and otherwise as lines for a log."""
    console = Console(stderr=True, soft_wrap=True)
    if not console.is_terminal:
        yield _Lines(activity, console)
        return
    columns = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(activity, progress.BarColumn(), *columns, console=console)

    def report(done: int, total: int) -> None:
        if not bar.task_ids:
            # Starting only now leaves the screen to the download's own bars, and keeps resumed bytes out of the rate.
            bar.add_task("", completed=done, total=total)
            bar.start()
        bar.update(bar.task_ids[0], completed=done)

    try:
        yield report
    finally:
        if bar.task_ids:
            bar.stop()


class _Lines:
    """Prints at each tenth of the work, and between tenths that are far apart."""

    def __init__(self, activity: str, console: Console) -> None:
        self._activity, self._console = activity, console
        self._start: tuple[float, int] | None = None
        self._printed_at, self._printed_tenths = 0.0, -1

    def __call__(self, done: int, total: int) -> None:
        now, percent = monotonic(), 100 * done // max(total, 1)
        began, resumed = self._start = self._start or (now, done)
        if percent // 10 == self._printed_tenths and now - self._printed_at < _SECONDS_BETWEEN_LINES:
            return
        self._printed_at, self._printed_tenths = now, percent // 10
        line = f"{self._activity}: {percent}%, {format_size(done)} of {format_size(total)}"
        if done > resumed and now > began:
            rate = (done - resumed) / (now - began)
            line += f", {format_size(rate)}/s, {timedelta(seconds=round((total - done) / rate))} left"
        self._console.print(line)
