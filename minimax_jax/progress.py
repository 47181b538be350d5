"""A progress bar on stderr, if that is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def progress_bar(activity: str, total: int, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how much is done. The bar is gone when the block ends."""
    if not (shown and sys.stderr.isatty()):
        yield lambda done: None
        return
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        activity, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)
